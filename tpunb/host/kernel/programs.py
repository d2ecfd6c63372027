"""Names a compiled program so that every host names it alike."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpunb.hostsets import host_ranges

_COLLECTIVE = re.compile(
    r" = ([^\n]*?) (all-(?:reduce|gather|to-all)|ragged-all-to-all|reduce-scatter"
    r"|collective-(?:permute|broadcast)|send|recv)(?:-start)?\(([^\n]*)"
)
_OPERATION = re.compile(r'op_name="([^"]*)"')
# Pallas kernels that talk to other chips are opaque calls, which say so in their settings.
_TALKING_KERNEL = re.compile(r'has_communication\\?"?: ?true')
_SHOWN_OUTPUTS = 2


@dataclass(frozen=True, slots=True)
class Program:
    label: str
    digest: int
    hosts: str  # those whose devices it runs on, like "0-3"
    communicates: bool


def identify(executable: Any, shardings: Sequence[Any], outputs: Sequence[Any]) -> Program | None:
    """None for a program on one host's devices."""
    devices = {device for sharding in set(shardings) for device in sharding.device_set}
    hosts = {device.process_index for device in devices}
    if len(hosts) < 2:
        return None
    module = executable.hlo_modules()[0]
    collectives = find_collectives(module.to_string())
    shapes = [output.str_short(short_dtypes=True).partition("{")[0] for output in outputs]
    shown = ", ".join(shapes[:_SHOWN_OUTPUTS] + ["…"] * (len(shapes) > _SHOWN_OUTPUTS))
    label = f"{module.name.removeprefix('jit_')} → {shown or 'nothing'}"
    digest = zlib.crc32(repr((module.name, shapes, collectives)).encode())
    return Program(label, digest, host_ranges(hosts), bool(collectives))


def find_collectives(hlo: str) -> list[str]:
    """Each one's kind, shape and origin, which tell apart two programs of one name."""
    found = [
        f"{kind} {shape} {_OPERATION.findall(rest)}"
        for shape, kind, rest in _COLLECTIVE.findall(hlo)
    ]
    return found + ["kernel"] * len(_TALKING_KERNEL.findall(hlo))
