"""Edits functions and classes in place, so that whatever holds one runs its new code.

IPython's autoreload is unsafe here: when a class's `dtype = jnp.float32` becomes `jnp.bfloat16`,
it rewrites `jnp.float32` itself.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import weakref
from collections.abc import Container, Mapping
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__", "__doc__", "__dict__")
_LAYOUT = (GetSetDescriptorType, MemberDescriptorType)  # these work only on their own class


class Definitions:
    def __init__(self) -> None:
        self._earlier: dict[tuple[str, str], weakref.WeakValueDictionary[int, Any]] = {}

    def update(self, module: ModuleType, before: Mapping[str, Any], own: Container[str]) -> None:
        """`before` is what the module held. Only what the `own` modules define is edited."""
        editor = _Editor(own)
        for name, old in before.items():
            for part in (old, _unwrap(old)):
                if editor.may_edit(part):
                    key = (module.__name__, name)
                    self._earlier.setdefault(key, weakref.WeakValueDictionary())[id(part)] = part
        for name, new in list(vars(module).items()):
            for old in list(self._earlier.get((module.__name__, name), {}).values()):
                editor.edit(old, new)
        editor.move_instances()


class _Editor:
    def __init__(self, own: Container[str]) -> None:
        self._own = own
        self._successors: dict[type, type] = {}

    def may_edit(self, value: Any) -> bool:
        return isinstance(value, FunctionType | type) and value.__module__ in self._own

    def edit(self, old: Any, new: Any) -> bool:
        """Whether `old` now behaves as `new`."""
        inner = _unwrap(old), _unwrap(new)  # as inside jax.jit
        if inner[0] is not old or inner[1] is not new:
            self.edit(*inner)
        if old is new or not (self.may_edit(old) and self.may_edit(new)):
            return old is new
        if (old.__module__, old.__qualname__) != (new.__module__, new.__qualname__):
            return False
        if isinstance(old, type) and isinstance(new, type):
            self._edit_class(old, new)
            return True
        return type(old) is type(new) and _edit_function(old, new)

    def move_instances(self) -> None:
        for instance in gc.get_referrers(*self._successors) if self._successors else ():
            if new := self._successors.get(type(instance)):
                with contextlib.suppress(TypeError):  # its slots differ, so it keeps its class
                    object.__setattr__(instance, "__class__", new)
                if isinstance(instance, enum.Enum):
                    _replace_member(instance)

    def _edit_class(self, old: type, new: type) -> None:
        if old in self._successors:
            return
        self._successors[old] = new
        for name in vars(old).keys() | vars(new).keys():
            was, now = vars(old).get(name), vars(new).get(name)
            if isinstance(was, _LAYOUT) or isinstance(now, _LAYOUT) or name == "__slots__":
                continue
            with contextlib.suppress(AttributeError, TypeError):  # some are read-only
                if name not in vars(new):
                    delattr(old, name)
                elif name not in vars(old) or not self.edit(was, now):
                    setattr(old, name, now)


def _edit_function(old: FunctionType, new: FunctionType) -> bool:
    names = old.__code__.co_freevars
    if names != new.__code__.co_freevars or old.__globals__ is not new.__globals__:
        return False
    for part in _FUNCTION_PARTS:
        setattr(old, part, getattr(new, part))
    for name, cell, fresh in zip(names, old.__closure__ or (), new.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            cell.cell_contents = (cell if name == "__class__" else fresh).cell_contents
    return True


def _replace_member(old: enum.Enum) -> None:
    """Members are compared by identity. One inside a tuple or list can only be made equal."""
    kind: Any = type(old)
    if kind.__eq__ is object.__eq__:
        kind.__eq__ = lambda one, other: type(one) is type(other) and one.name == other.name
    if (new := kind.__members__.get(old.name)) is None:
        return
    for holder in gc.get_referrers(old):
        fields = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
        if isinstance(fields, dict):
            fields.update({name: new for name, value in fields.items() if value is old})


def _unwrap(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return _unwrap(value.__func__)
    is_wrapper = callable(value) and "__wrapped__" in getattr(value, "__dict__", {})
    return _unwrap(value.__wrapped__) if is_wrapper and not isinstance(value, type) else value
