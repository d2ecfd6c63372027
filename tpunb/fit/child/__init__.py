"""Tries one cell on one slice, for `%%tpu_fit`.

It is a process of its own, so that the notebook never imports JAX and Stop can end a compile.
"""
