"""Plain data and NumPy arrays as bytes that any Python and NumPy version reads, without pickle."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import msgpack

from tpunb.errors import TpunbError
from tpunb.units import format_bytes

MAX_VALUE_BYTES = 64 << 20
_TUPLE, _SET, _COMPLEX, _BIG_INT, _ARRAY, _SCALAR = range(6)


def dump_value(value: Any, convert: Callable[[Any], Any] = lambda value: value) -> bytes:
    """`convert` may turn an object of some other type into one that can cross."""

    def to_extension(item: Any) -> msgpack.ExtType:
        return _to_extension(convert(item), lambda part: dump_value(part, convert))

    data = bytes(msgpack.packb(value, default=to_extension, strict_types=True))
    _check_size(len(data))
    return data


def load_value(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_from_extension, strict_map_key=False)


def _to_extension(value: Any, dump: Callable[[Any], bytes]) -> msgpack.ExtType:
    import numpy as np

    kind = type(value)
    if kind is tuple:
        return msgpack.ExtType(_TUPLE, dump(list(value)))
    if kind is set:
        return msgpack.ExtType(_SET, dump(list(value)))
    if kind is complex:
        return msgpack.ExtType(_COMPLEX, dump([value.real, value.imag]))
    if kind is int:
        return msgpack.ExtType(_BIG_INT, hex(value).encode())
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
        _check_size(value.nbytes)
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return msgpack.ExtType(_ARRAY if kind is np.ndarray else _SCALAR, buffer.getvalue())
    raise TpunbError(
        f"A {kind.__module__}.{kind.__qualname__} cannot cross between notebook and slice.",
        "Convert it to numbers, text, bytes, NumPy arrays, or lists, tuples, sets and dicts.",
    )


def _from_extension(code: int, data: bytes) -> Any:
    import numpy as np

    if code == _TUPLE:
        return tuple(load_value(data))
    if code == _SET:
        return set(load_value(data))
    if code == _COMPLEX:
        return complex(*load_value(data))
    if code == _BIG_INT:
        return int(data, 16)
    array = np.load(io.BytesIO(data), allow_pickle=False)
    return array if code == _ARRAY else array[()]


def _check_size(size: int) -> None:
    if size > MAX_VALUE_BYTES:
        raise TpunbError(
            f"{format_bytes(size)} is more than one transfer takes "
            f"({format_bytes(MAX_VALUE_BYTES)}).",
            "Send it in parts, or read it from shared storage.",
        )
