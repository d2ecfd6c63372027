"""Stands in for a later JAX, in which replacing a private name has no effect."""

import sys
import types

if "tpunb.host.kernel" in " ".join(sys.orig_argv):
    from jax._src.interpreters import pxla

    pxla.__class__ = type("Frozen", (types.ModuleType,), {"__setattr__": lambda *_: None})
