"""Kubernetes' rules for names."""

from __future__ import annotations

import re

from tpunb.errors import TpunbError


def kubernetes_name(typed: str, what: str, longest: int = 63) -> str:
    name = typed.strip().lower()
    if len(name) > longest or not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
        raise TpunbError(
            f"{typed[:70]!r} cannot name {what}.",
            f"Use up to {longest} letters, digits and dashes.",
        )
    return name
