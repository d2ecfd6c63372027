"""Pickles a kernel's variables so that they come back as if they had never left."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import jax
from ray import cloudpickle  # on every host, whatever its image

from tpunb.host.kernel import array_store, registrations

_FUNCTION_FIELDS = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)


def dumps(value: Any, namespace: dict[str, Any], store: Callable[[Any], Any]) -> bytes:
    """`store` takes each array, and returns what stands for it."""

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, item: Any) -> Any:
            if item is namespace:
                return "namespace", None
            if isinstance(item, jax.Device):
                return "device", (item.platform, item.id)
            return ("array", store(item)) if array_store.is_storable(item) else None

        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, types.FunctionType) and item.__globals__ is namespace:
                return _reduce_function(item)
            if isinstance(item, io.IOBase) and not isinstance(item, io.StringIO | io.BytesIO):
                raise TypeError("it is a file")  # cloudpickle would quietly copy its text
            if isinstance(item, jax.Array) and jax.dtypes.issubdtype(
                item.dtype, jax.dtypes.prng_key
            ):
                return _make_key, (jax.random.key_data(item), str(jax.random.key_impl(item)))
            reduced = super().reducer_override(item)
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
            return fetch(key) if kind == "array" else namespace

    with registrations.unpickling():
        return Unpickler(io.BytesIO(data)).load()


def _reduce_function(function: types.FunctionType) -> tuple[Any, ...]:
    """cloudpickle would give it a frozen copy of its globals, and fail if one cannot be kept."""
    cells = function.__closure__ or ()
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    arguments = (function.__code__, function.__globals__, len(cells))
    return _make_function, arguments, (fields, cells), None, None, _fill_function


def _make_function(code: types.CodeType, namespace: dict[str, Any], cell_count: int) -> Any:
    cells = tuple(types.CellType() for _ in range(cell_count))  # filled later: one may hold it
    return types.FunctionType(code, namespace, closure=cells or None)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], Any]) -> None:
    fields, cells = state
    for name, value in fields.items():
        setattr(function, name, value)
    for own, saved in zip(function.__closure__ or (), cells, strict=True):
        if saved != types.CellType():
            own.cell_contents = saved.cell_contents


def _fill_class(cls: type, whole: tuple[Any, Any, Any]) -> None:
    set_state, state, registered = whole
    set_state(cls, state)
    registrations.repeat(cls, *registered)


def _make_key(data: Any, impl: str) -> Any:
    return jax.random.wrap_key_data(data, impl=impl)
