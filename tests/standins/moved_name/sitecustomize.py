"""Stands in for a later JAX, in which the name in MOVED_NAME has gone, as far as tpunb can see.

`module:attribute` hides a module's attribute, and `module:Class.attribute` one of its instances'.
`module:` makes replacing its attributes have no effect. MOVED_VERSION is what it calls itself.
"""

import importlib
import os
import sys
import types


def hiding(name, base):
    def get(self, wanted):
        if wanted == name and f"{os.sep}tpunb{os.sep}host" in sys._getframe(1).f_code.co_filename:
            raise AttributeError(f"no {name} here")
        return base(self, wanted)

    return get


if "tpunb.host.kernel" in " ".join(sys.orig_argv):
    import jax

    jax.__version__ = os.environ.get("MOVED_VERSION", jax.__version__)
    where, _, path = os.environ["MOVED_NAME"].partition(":")
    module, (owner, _, name) = importlib.import_module(where), path.rpartition(".")
    if owner:
        cls = getattr(module, owner)
        cls.__getattribute__ = hiding(name, cls.__getattribute__)
    else:
        members = {"__getattribute__": hiding(name, types.ModuleType.__getattribute__)}
        members.update({} if name else {"__setattr__": lambda *_: None})
        module.__class__ = type("Moved", (types.ModuleType,), members)
