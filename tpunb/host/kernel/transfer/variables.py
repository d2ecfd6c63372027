"""Push and pull, at the kernel's end. Neither launches a collective."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from tpunb._util.memory import check_room
from tpunb.errors import TpunbError
from tpunb.host.kernel.lockstep.ledger import Ledger
from tpunb.host.kernel.transfer.streams import Streams
from tpunb.host.startup import is_emulated
from tpunb.protocol import arrays, values
from tpunb.protocol import host_calls as calls
from tpunb.protocol.objects import Side

try:
    from xxhash import xxh3_64_intdigest as _digest
except ImportError:  # Ray's images lack it, and an install would cost more than it saves
    from zlib import crc32 as _digest  # type: ignore[assignment]

_DRAIN_S = 60


@dataclass
class _Slot:
    """Stands for an array that has yet to arrive."""

    number: int
    shape: tuple[int, ...]


class Variables:
    def __init__(self, namespace: dict[str, Any], streams: Streams, ledger: Ledger) -> None:
        self._side = Side(namespace, "ray.cloudpickle")
        self._streams, self._ledger = streams, ledger

    def plan_shards(self, call: calls.PlanShards) -> list[Any]:
        import jax

        header = call.header
        slots = [_Slot(n, tuple(shape)) for n, (_, shape) in enumerate(values.array_specs(header))]
        layout = eval(call.sharding, {"P": jax.sharding.PartitionSpec, **self._side.namespace})
        shardings = self._streams.held[call.key] = {}

        def assign(wanted: Any, part: Any) -> None:
            for slot in jax.tree.leaves(part):
                if isinstance(slot, _Slot):
                    shardings[slot.number] = self._as_sharding(wanted)

        is_spec = lambda node: isinstance(node, jax.sharding.PartitionSpec)  # noqa: E731
        for value in values.unpack(header, slots, self._side, is_notebook=False).values():
            jax.tree.map(assign, layout, value, is_leaf=is_spec)
        if not shardings:
            raise TpunbError("There is no array to shard.", "Make it one with numpy.asarray.")
        parts: list[Any] = [None] * len(slots)
        for number, sharding in shardings.items():
            shape = slots[number].shape
            sharding.shard_shape(shape)  # raises if it does not divide
            indices = sharding.addressable_devices_indices_map(shape).values()
            parts[number] = sorted({arrays.bounds_of(index, shape) for index in indices})
        return parts

    def stage(self, call: calls.StageVariables) -> None:
        header, *buffers = self._streams.arrived(call.key)
        specs = values.array_specs(header)
        parts: list[dict[Any, np.ndarray]] = [{} for _ in specs]
        for (number, bounds), buffer in zip(call.places, buffers, strict=True):
            dtype, shape = specs[number]
            part_shape = shape if bounds is None else arrays.shape_of(bounds)
            parts[number][bounds] = arrays.from_bytes(buffer, dtype, part_shape)
        shardings = self._streams.held.get(call.key, {})
        found = [
            _assemble(tuple(specs[n][1]), shardings[n], own) if n in shardings else own[None]
            for n, own in enumerate(parts)
        ]
        self._streams.held[call.key] = values.unpack(header, found, self._side, is_notebook=False)

    def commit(self, call: calls.CommitVariables) -> None:
        self._side.namespace.update(self._streams.held.pop(call.key))

    def open(self, call: calls.OpenVariable) -> bytes | None:
        name, compare = call.name, call.compare
        if name not in self._side.namespace:
            return None
        wanted = {name: self._side.namespace[name]}
        packed = values.pack(wanted, self._side, call.python, for_notebook=True, transfer=call.key)
        self._check_readable(name, packed.arrays, call.in_step_until)
        pieces, listing = list[Any]([packed.header]), []

        def add(data: Any, must_compare: bool) -> list[int]:
            pieces.append(data := arrays.as_bytes(data))
            return [len(pieces) - 1, _digest(data) if must_compare else 0]

        for array in packed.arrays:
            spec = [arrays.describe_dtype(array.dtype), array.shape]
            if isinstance(array, np.ndarray):
                listing.append([*spec, add(array, compare), None])
                continue
            from tpunb.host.kernel.snapshot.array_store import to_numpy

            shards = {arrays.bounds_of(s.index, array.shape): s for s in array.addressable_shards}
            if array.is_fully_replicated and shards:
                listing.append([*spec, add(to_numpy(array.addressable_data(0)), compare), None])
            elif array.is_fully_addressable:
                whole = np.empty(array.shape, array.dtype)
                for shard in shards.values():
                    whole[shard.index] = to_numpy(shard.data)
                listing.append([*spec, add(whole, compare), None])
            else:
                held = len(array.sharding.device_set) * np.prod(
                    array.sharding.shard_shape(array.shape)
                )
                parts = [[b, *add(to_numpy(s.data), held > array.size)] for b, s in shards.items()]
                listing.append([*spec, None, parts])
        self._streams.held[call.key] = pieces
        return bytes(msgpack.packb([len(packed.header), _digest(packed.header), listing]))

    def _check_readable(self, name: str, found: list[Any], in_step_until: dict[str, int]) -> None:
        on_devices = [array for array in found if not isinstance(array, np.ndarray)]
        if not on_devices:
            return
        from tpunb.host.kernel.snapshot import array_store

        deadline, unsound = time.monotonic() + _DRAIN_S, self._ledger.first_after(in_step_until)
        for array in on_devices:
            if array_store.is_unreduced(array):
                raise TpunbError(
                    f"{name} holds an unreduced array, whose shards have yet to be summed.",
                    "Give it a sharding without `unreduced` first, with jax.reshard.",
                )
            if reason := array_store.unreadable(array, deadline, unsound):
                raise TpunbError(f"{name} holds an array that cannot be read: {reason}.")
        if not is_emulated(os.environ):  # CPU devices' memory is the host's already
            check_room(sum(map(array_store.stored_bytes, on_devices)), "the host")

    def _as_sharding(self, wanted: Any) -> Any:
        sharding = sys.modules["jax"].sharding
        if isinstance(wanted, sharding.Sharding):
            return wanted
        mesh = self._side.namespace.get("mesh")
        if isinstance(wanted, sharding.PartitionSpec) and isinstance(mesh, sharding.Mesh):
            return sharding.NamedSharding(mesh, wanted)
        raise TpunbError(
            f"The sharding is a {type(wanted).__name__}.",
            "Name a Sharding that the slice has, or give P(…) if it has a variable named mesh.",
        )


def _assemble(shape: tuple[int, ...], sharding: Any, parts: dict[Any, np.ndarray]) -> Any:
    def part(index: Any) -> np.ndarray:
        return parts[arrays.bounds_of(index, shape)]

    return sys.modules["jax"].make_array_from_callback(shape, sharding, part)
