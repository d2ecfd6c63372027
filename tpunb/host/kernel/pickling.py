"""Pickles a kernel's variables so that they come back as if they had never left."""

from __future__ import annotations

import importlib
import io
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from ray import cloudpickle  # on every host, whatever its image

from tpunb.host.kernel import array_internals, array_store, registrations
from tpunb.host.kernel.libraries import library_of
from tpunb.protocol.functions import reduce_custom_vjp, reduce_function


def dumps(value: Any, namespace: dict[str, Any], store: Callable[[Any], Any]) -> bytes:
    """`store` takes each array, and returns what stands for it."""

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, item: Any) -> Any:
            if item is namespace:
                return "namespace", None
            if type(item) is dict and _is_module_scope(item):
                return "scope", item["__name__"]
            if isinstance(item, jax.Device):
                return "device", (item.platform, item.id)
            return ("array", store(item)) if array_store.is_storable(item) else None

        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, types.FunctionType) and item.__globals__ is namespace:
                return reduce_function(item)
            if reference := _wrapper_in_users_module(item):
                return pkgutil.resolve_name, (reference,)
            if isinstance(item, io.IOBase) and not isinstance(item, io.StringIO | io.BytesIO):
                raise TypeError("it is a file")  # cloudpickle would quietly copy its text
            if isinstance(item, jax.Array) and jax.dtypes.issubdtype(
                item.dtype, jax.dtypes.prng_key
            ):
                return _make_key, (jax.random.key_data(item), str(jax.random.key_impl(item)))
            if isinstance(item, jax.Array) and array_store.is_unreduced(item):
                return array_internals.reduce_unreduced(item)
            reduced = reduce_custom_vjp(item) or super().reducer_override(item)
            is_copied = isinstance(item, types.FunctionType) and reduced is not NotImplemented
            if is_copied and _is_module_scope(item.__globals__):
                # Copied globals would miss edits, and jax.checkpoint's cannot be pickled.
                return reduce_function(item)
            if isinstance(item, type) and item.__module__ == "__main__" and len(reduced) == 6:
                make, arguments, state, _, _, set_state = reduced
                whole = (set_state, state, registrations.of(item))
                return make, arguments, whole, None, None, _fill_class
            return reduced

    file = io.BytesIO()
    Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes, namespace: dict[str, Any], fetch: Callable[[Any], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            kind, key = reference
            if kind == "device":
                return next(device for device in jax.devices(key[0]) if device.id == key[1])
            if kind == "scope":
                return vars(importlib.import_module(key))
            return fetch(key) if kind == "array" else namespace

    with registrations.unpickling():
        return Unpickler(io.BytesIO(data)).load()


def _is_module_scope(scope: dict[Any, Any]) -> bool:
    name, file = scope.get("__name__"), scope.get("__file__")
    if not (isinstance(name, str) and isinstance(file, str)):
        return False
    return getattr(sys.modules.get(name), "__dict__", None) is scope


def _wrapper_in_users_module(item: Any) -> str | None:
    """Such as a jitted function. It must come back as its module's own, for edits to find it."""
    fields = getattr(item, "__dict__", {}) if callable(item) else {}
    if "__wrapped__" not in fields:
        return None
    module, name = str(fields.get("__module__")), str(fields.get("__qualname__"))
    scope = getattr(sys.modules.get(module), "__dict__", {})
    if scope.get(name) is not item or not _is_module_scope(scope) or library_of(scope["__file__"]):
        return None
    return f"{module}:{name}"


def _fill_class(cls: type, whole: tuple[Any, Any, Any]) -> None:
    set_state, state, registered = whole
    set_state(cls, state)
    registrations.repeat(cls, *registered)


def _make_key(data: Any, impl: str) -> Any:
    return jax.random.wrap_key_data(data, impl=impl)
