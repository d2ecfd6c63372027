"""Reads a target from what people type."""

from __future__ import annotations

from tpunb import settings
from tpunb.clusters.address import AddressTarget
from tpunb.clusters.emulator.target import EmulatorTarget
from tpunb.clusters.target import Target
from tpunb.errors import ClusterError


def resolve_target(text: str | None) -> Target:
    typed = (text or "").strip() or settings.default_target()
    if typed.lower() in ("local", "emulator"):
        return EmulatorTarget()
    if ":" in typed:
        return AddressTarget(typed)
    raise ClusterError(
        f"{typed[:80]!r} is not a cluster that tpunb can find.",
        "Use local for the emulator, or a Ray dashboard's address, like http://HEAD:8265.",
    )
