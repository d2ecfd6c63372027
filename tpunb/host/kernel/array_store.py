"""This host's shards of JAX arrays, and large NumPy arrays, in one file. It launches nothing."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import IO, Any

import jax
import numpy as np
from jax._src.array import ArrayImpl

from tpunb.protocol.arrays import as_bytes

_LARGE_BYTES = 1 << 20


@dataclass
class StoredArray:
    shape: tuple[int, ...]
    dtype: Any
    offsets: list[int]  # one for each local shard
    sharding: Any = None  # None for NumPy
    devices: tuple[Any, ...] = ()
    weak_type: bool = False
    committed: bool = True


def is_storable(value: object) -> bool:
    if type(value) is np.ndarray:
        return (
            value.nbytes >= _LARGE_BYTES and value.flags.c_contiguous and not value.dtype.hasobject
        )
    return type(value) is ArrayImpl


def unreadable(array: Any, deadline: float, first_unsound: float) -> str | None:
    """Why its values cannot be had. Reading one that never becomes ready would hang."""
    if getattr(array, "tpunb_serial", 0) >= first_unsound:
        return "it was made after the hosts went out of step"
    if array.is_deleted():
        return "it was donated or deleted"
    while not array.is_ready():
        if time.monotonic() > deadline:
            return "it is still being computed"
        time.sleep(0.01)
    try:
        array.block_until_ready()
    except jax.errors.JaxRuntimeError:
        return "its computation failed"
    return None


def stored_bytes(array: Any) -> int:
    if type(array) is np.ndarray:
        return int(array.nbytes)
    return sum({str(s.index): s.data.nbytes for s in array.addressable_shards}.values())


def write(file: IO[bytes], array: Any) -> StoredArray:
    if type(array) is np.ndarray:
        return StoredArray(array.shape, array.dtype, [_append(file, array)])
    shards, offsets = array.addressable_shards, dict[str, int]()
    for shard in shards:
        if str(shard.index) not in offsets:  # replicas are written once
            offsets[str(shard.index)] = _append(file, np.asarray(shard.data))
    return StoredArray(
        array.shape,
        array.dtype,
        [offsets[str(shard.index)] for shard in shards],
        array.sharding,
        tuple(shard.device for shard in shards),
        array.weak_type,
        array.committed,
    )


def read(file: IO[bytes], stored: StoredArray) -> Any:
    sharding = stored.sharding
    if sharding is None:
        return _take(file, stored.offsets[0], stored.shape, stored.dtype)
    shards = [
        jax.device_put(
            _take(file, offset, sharding.shard_shape(stored.shape), stored.dtype),
            jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind),
        )
        for offset, device in zip(stored.offsets, stored.devices, strict=True)
    ]
    array: Any = jax.make_array_from_single_device_arrays(stored.shape, sharding, shards)
    if stored.weak_type or not stored.committed:
        # Both change what later programs compute, and no public function sets them.
        aval = array.aval.update(weak_type=stored.weak_type)
        array = ArrayImpl(aval, sharding, shards, committed=stored.committed)
    return array


def _append(file: IO[bytes], array: np.ndarray) -> int:
    offset = file.tell()
    file.write(as_bytes(array))
    return offset


def _take(file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    array = np.empty(shape, dtype)
    file.seek(offset)
    file.readinto(as_bytes(array))  # type: ignore[attr-defined]
    return array
