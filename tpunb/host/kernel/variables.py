"""Push and pull, at the kernel's end. Neither launches a collective."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from tpunb.errors import TpunbError
from tpunb.host.kernel.ledger import Ledger
from tpunb.host.kernel.parcels import Parcels
from tpunb.host.startup import is_emulated
from tpunb.memory import check_room
from tpunb.protocol import arrays, values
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
    def __init__(self, namespace: dict[str, Any], parcels: Parcels, ledger: Ledger) -> None:
        self._side = Side(namespace, "ray.cloudpickle")
        self._parcels, self._ledger = parcels, ledger

    def plan_shards(self, parcel: str, header: bytes, expression: str) -> list[Any]:
        """For each array in a push, the parts of it that this host's devices hold."""
        import jax

        slots = [_Slot(n, tuple(shape)) for n, (_, shape) in enumerate(values.array_specs(header))]
        layout = eval(expression, {"P": jax.sharding.PartitionSpec, **self._side.namespace})
        shardings = self._parcels.held[parcel] = {}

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

    def stage_variables(self, parcel: str, places: list[Any]) -> None:
        """`places` says, for each buffer after the header, its array and which part it is."""
        header, *buffers = self._parcels.arrived(parcel)
        specs = values.array_specs(header)
        parts: list[dict[Any, np.ndarray]] = [{} for _ in specs]
        for (number, listed), buffer in zip(places, buffers, strict=True):
            dtype, shape = specs[number]
            bounds = None if listed is None else tuple(map(tuple, listed))
            part_shape = shape if bounds is None else arrays.shape_of(bounds)
            parts[number][bounds] = arrays.from_bytes(buffer, dtype, part_shape)
        shardings = self._parcels.held.get(parcel, {})
        found = [
            _assemble(tuple(specs[n][1]), shardings[n], own) if n in shardings else own[None]
            for n, own in enumerate(parts)
        ]
        self._parcels.held[parcel] = values.unpack(header, found, self._side, is_notebook=False)

    def commit_variables(self, parcel: str) -> None:
        self._side.namespace.update(self._parcels.held.pop(parcel))

    def open_variable(
        self, parcel: str, name: str, python: str, compare: bool, in_step_until: dict[str, int]
    ) -> bytes | None:
        """Lists the pieces on offer: the header, then each array's own. None if it is not here."""
        if name not in self._side.namespace:
            return None
        packed = values.pack(
            {name: self._side.namespace[name]},
            self._side,
            python,
            for_notebook=True,
            transfer=parcel,
        )
        self._check_readable(name, packed.arrays, in_step_until)
        pieces, listing = list[Any]([packed.header]), []

        def add(data: Any, must_compare: bool) -> list[int]:
            pieces.append(data := arrays.as_bytes(data))
            return [len(pieces) - 1, _digest(data) if must_compare else 0]

        for array in packed.arrays:
            spec = [arrays.describe_dtype(array.dtype), array.shape]
            if isinstance(array, np.ndarray):
                listing.append([*spec, add(array, compare), None])
                continue
            from tpunb.host.kernel.array_store import to_numpy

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
        self._parcels.held[parcel] = pieces
        return bytes(msgpack.packb([len(packed.header), _digest(packed.header), listing]))

    def send_pieces(self, parcel: str, numbers: list[int]) -> int:
        return self._parcels.offer(parcel, [self._parcels.held[parcel][n] for n in numbers])

    def _check_readable(self, name: str, found: list[Any], in_step_until: dict[str, int]) -> None:
        on_devices = [array for array in found if not isinstance(array, np.ndarray)]
        if not on_devices:
            return
        from tpunb.host.kernel import array_store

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
