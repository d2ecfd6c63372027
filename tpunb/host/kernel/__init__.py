"""Runs inside a host's kernel process, beside JAX and the user's code."""
