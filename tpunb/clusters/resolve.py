"""Reads a target from what people type."""

from __future__ import annotations

import re
import shlex

from tpunb import settings
from tpunb.clusters.address import AddressTarget
from tpunb.clusters.emulator.target import EmulatorTarget
from tpunb.clusters.target import Target
from tpunb.errors import ClusterError

_WITH_CONTEXT = re.compile(r"(\S+)\s+--context[=\s]\s*(\S+|'[^']*')")
_RAYCLUSTER = re.compile(r"(?:([a-z0-9-]{1,63})/)?([a-z0-9][a-z0-9.-]{0,252})")


def resolve_target(text: str | None, context: str | None = None) -> Target:
    typed = (text or "").strip() or settings.default_target()
    if match := _WITH_CONTEXT.fullmatch(typed):
        typed, context = match[1], context or shlex.split(match[2])[0]
    if not context and typed.lower() in ("local", "emulator"):
        return EmulatorTarget()
    if not context and ":" in typed:
        return AddressTarget(typed)
    if match := _RAYCLUSTER.fullmatch(typed.lower()):
        from tpunb.clusters.kuberay.target import find_target  # the Kubernetes client loads slowly

        return find_target(match[1], match[2], context)
    raise ClusterError(
        f"{typed[:80]!r} is not a cluster that tpunb can find.",
        "Use local for the emulator, a Ray dashboard's address like http://HEAD:8265, or a "
        "RayCluster as [NAMESPACE/]NAME. Only a RayCluster takes --context.",
    )
