"""The clusters that this user can be offered."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tpunb import settings
from tpunb.client import registry
from tpunb.units import plural


@dataclass(frozen=True)
class KnownTarget:
    name: str
    about: str


def known_targets() -> list[KnownTarget]:
    about = {"local": ["the emulator, on this machine's CPUs"]}
    if (default := settings.default_target()) != "local":
        about.setdefault(default, []).append("from TPUNB_CLUSTER")
    for target, count in Counter(record.target for record in registry.all_records()).items():
        about.setdefault(target, []).append(f"you reserved {plural(count, 'slice')} here")
    return [KnownTarget(name, "; ".join(said)) for name, said in about.items()]
