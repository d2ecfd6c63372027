"""How much memory this machine, or this container, has to spare."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from tpunb._util.units import format_bytes
from tpunb.errors import TpunbError


def available_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or its limit is "max"
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        used = int(usage["anon"]) + int(usage["shmem"])
        available = min(available, int((group / "memory.max").read_text()) - used)
    return available


def check_room(needed: int, where: str) -> None:
    if needed > 1 << 24 and needed > (room := available_bytes()):
        raise TpunbError(
            f"This takes {format_bytes(needed)} of memory, and {where} has "
            f"{format_bytes(room)} free.",
            "Nothing was moved. Send a part of it, or use shared storage.",
        )
