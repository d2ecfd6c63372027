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
from tpunb.protocol.functions import reduce_function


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
                return reduce_function(item)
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


def _fill_class(cls: type, whole: tuple[Any, Any, Any]) -> None:
    set_state, state, registered = whole
    set_state(cls, state)
    registrations.repeat(cls, *registered)


def _make_key(data: Any, impl: str) -> Any:
    return jax.random.wrap_key_data(data, impl=impl)
