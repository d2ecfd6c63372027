"""Decides the axes that a saved mesh gets on another number of devices. Pure."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from tpunb.errors import SaveError

Axes = Mapping[str, int]

_DATA_AXIS = re.compile(r"data|batch|dp|fsdp|replicas?|(data|batch)_?parallel", re.IGNORECASE)
_AXIS = r"""["']?([\w.-]+)["']?\s*[=:]\s*([1-9]\d{0,6})"""


def parse_mesh(typed: str) -> dict[str, int]:
    text = typed.strip().strip("{}()").strip()
    if len(text) > 500 or not re.fullmatch(rf"{_AXIS}(?:[\s,]+{_AXIS})*,?", text):
        raise SaveError(f"--mesh takes axes like data=8,model=4, not {typed[:40]!r}.")
    pairs = re.findall(_AXIS, text)
    if len(axes := {name: int(size) for name, size in pairs}) < len(pairs):
        raise SaveError(f"--mesh {text} names an axis twice.")
    return axes


def format_axes(axes: Axes) -> str:
    return ",".join(f"{name}={size}" for name, size in axes.items())


def check_meshes(saved: Sequence[Axes], devices: int, given: Sequence[Axes]) -> list[str]:
    """Raises unless every mesh has its axes. Returns a line for each that changes."""
    for axes in given:
        if not any(axes.keys() <= old.keys() for old in saved):
            found = "; ".join(map(format_axes, saved)) or "none"
            raise SaveError(f"No saved mesh has the axes {format_axes(axes)}.", f"It has: {found}.")
    changes = [(old, new_axes(old, devices, given)) for old in saved]
    return [f"The mesh {format_axes(a)} is now {format_axes(b)}." for a, b in changes if a != b]


def new_axes(old: Axes, devices: int, given: Iterable[Axes]) -> dict[str, int]:
    fixed = max((axes for axes in given if axes.keys() <= old.keys()), key=len, default={})
    axes = {**old, **fixed}
    if math.prod(axes.values()) == devices:
        return axes
    free = {name: size for name, size in old.items() if name not in fixed}
    example = {**dict.fromkeys(old, 1), next(iter(old), "data"): devices}
    remedy = f"Give sizes whose product is {devices}, such as: --mesh {format_axes(example)}"
    if not free:
        raise SaveError(f"The mesh {format_axes(axes)} does not have {devices} devices.", remedy)
    if (growing := _plain_choice(free)) is None:
        raise SaveError(
            f"It is ambiguous which axis of the mesh {format_axes(old)} should change for "
            f"{devices} devices.",
            remedy,
        )
    rest = {name: size for name, size in axes.items() if name != growing}
    axes[growing], remainder = divmod(devices, math.prod(rest.values()))
    if remainder:
        raise SaveError(f"{format_axes(rest)} does not divide {devices} devices.", remedy)
    return axes


def _plain_choice(axes: Axes) -> str | None:
    """The one that splits the data, or else the only one that splits anything."""
    candidates = [name for name in axes if _DATA_AXIS.fullmatch(name)] or list(axes)
    if candidates[1:]:
        candidates = [name for name in candidates if axes[name] > 1]
    return candidates[0] if len(candidates) == 1 else None
