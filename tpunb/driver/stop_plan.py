"""Decides how to stop a cell, from where its hosts are. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Clock(NamedTuple):
    count: int  # type: ignore[assignment]
    quiet_s: float
    usual_pause_s: float

    def has_stopped(self, least_s: float) -> bool:
        return not self.count or self.quiet_s > max(least_s, 2 * self.usual_pause_s)


# A host's clocks: its launches with collectives, and its other cross-host launches.
Position = Sequence[Clock]


def choose_target(positions: Sequence[Position], least_s: float) -> tuple[int, int] | None:
    """Which clock to stop by, and at what count. None if a plain interrupt keeps them in step.

    Each host is held, and can have launched once more than it said.
    """
    collectives, others = zip(*positions, strict=True)
    is_level = len({clock.count for clock in collectives}) == 1
    if not is_level or not all(clock.has_stopped(least_s) for clock in collectives):
        return 0, max(clock.count for clock in collectives) + 1
    # With no collectives hosts drift apart, and a plain interrupt would mix steps in one array.
    if not any(clock.has_stopped(least_s) for clock in others):
        return 1, max(clock.count for clock in others) + 1
    return None
