"""The least that a program's arguments and outputs take on one device.

It reads the signature of the StableHLO, which is what the compiler gets: unused arguments are gone,
and every way to give a sharding looks alike.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Meshes = Mapping[str, Mapping[str, int]]

_NAMED_REPLICAS = 3


@dataclass(frozen=True)
class Buffer:
    name: str
    kind: str  # its global shape and element type
    size: int  # bytes of one device's HBM
    is_replicated: bool
    is_donated: bool


def describe(lowered: Any) -> dict[str, Any]:
    module = lowered.compiler_ir("stablehlo").operation
    devices = int(module.attributes["mhlo.num_partitions"].value)
    parts = {op.attributes["sym_name"].value: op for op in module.regions[0].blocks[0].operations}
    meshes = {
        name: {
            axis: int(n) for axis, n in re.findall(r'"([^"]*)"=(\d+)', str(op.attributes["mesh"]))
        }
        for name, op in parts.items()
        if op.operation.name == "sdy.mesh"
    }
    main = parts["main"]

    def buffers(key: str, names: list[str], types: Any) -> list[Buffer]:
        lists = main.attributes[key] if key in main.attributes else [()] * len(names)
        attributes = [{entry.name: str(entry.attr) for entry in own} for own in lists]
        return [
            read_buffer(name, str(kind), own, meshes, devices)
            for name, kind, own in zip(names, types, attributes, strict=True)
        ]

    names = [getattr(a.location, "name_str", "an argument") for a in main.arguments]
    arguments = buffers("arg_attrs", names, main.type.inputs)
    outputs = buffers("res_attrs", [""] * len(main.type.results), main.type.results)
    return {"devices_used": devices, **add_up(arguments, outputs)}


def read_buffer(
    name: str, kind: str, attributes: Mapping[str, str], meshes: Meshes, devices: int
) -> Buffer:
    size = 0  # a token
    if tensor := re.fullmatch(r"tensor<((?:\d+x)*)(complex<)?[a-z]+(\d+)\w*>?>", kind):
        bits = 8 if tensor[3] == "1" else int(tensor[3]) * (2 if tensor[2] else 1)
        size = math.prod(map(int, tensor[1].split("x")[:-1])) * bits // 8
    elif "token" not in kind:
        raise ValueError(f"unknown type {kind}")
    if "host" in attributes.get("mhlo.memory_kind", ""):
        size = 0
    shards = _count_shards(attributes, meshes) or devices  # the compiler can do no better
    is_donated = "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes
    return Buffer(name, kind, size // shards, shards == 1 < devices, is_donated)


def add_up(arguments: list[Buffer], outputs: list[Buffer]) -> dict[str, Any]:
    taken, given = (sum(buffer.size for buffer in side) for side in (arguments, outputs))
    donated = sum(buffer.size for buffer in arguments if buffer.is_donated)
    unclaimed, donatable = Counter(buffer.kind for buffer in outputs), 0
    for buffer in sorted(arguments, key=lambda buffer: not buffer.is_donated):
        if unclaimed[buffer.kind] > 0:
            unclaimed[buffer.kind] -= 1
            donatable += 0 if buffer.is_donated else buffer.size
    replicated = sorted((b for b in arguments if b.is_replicated), key=lambda b: -b.size)
    return {
        "arguments": taken,
        "outputs": given,
        # All arguments are there at the start; all outputs and undonated arguments at the end.
        "lower_bound": max(taken, taken - donated + given),
        "donatable": donatable,
        "replicated": [(buffer.name, buffer.size) for buffer in replicated[:_NAMED_REPLICAS]],
    }


def _count_shards(attributes: Mapping[str, str], meshes: Meshes) -> int | None:
    """None where the compiler may choose."""
    if shardy := attributes.get("sdy.sharding"):
        if not (found := re.match(r'#sdy\.sharding<@(\w+), \[((?:"[^"]*"|[^\]"])*)\]', shardy)):
            raise ValueError(f"unknown sharding {shardy}")
        axes = re.findall(r'"([^"]*)"', found[2])
        return None if "?" in found[2] else math.prod(meshes[found[1]][axis] for axis in axes)
    gspmd = attributes.get("mhlo.sharding", "")
    if tiles := re.search(r"devices=\[([\d,]+)\]", gspmd):
        counts = tiles[1].split(",")
        return math.prod(map(int, counts[:-1] if "last_tile_dim_replicate" in gspmd else counts))
    return 1 if gspmd == '"{replicated}"' else None
