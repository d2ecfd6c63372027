"""Decides how to stop a cell, from where its hosts are. Pure."""

from __future__ import annotations

from collections.abc import Sequence

from tpunb.protocol.host_calls import Position


def choose_target(positions: Sequence[Position], least_s: float) -> tuple[int, int] | None:
    """Which clock to stop by, and at what count. None if a plain interrupt keeps them in step.

    Each host is held, and can have launched once more than it said.
    """
    collectives, others = zip(*(position.clocks for position in positions), strict=True)
    is_level = len({clock.count for clock in collectives}) == 1
    if not is_level or not all(clock.has_stopped(least_s) for clock in collectives):
        return 0, max(clock.count for clock in collectives) + 1
    # With no collectives hosts drift apart, and a plain interrupt would mix steps in one array.
    if not any(clock.has_stopped(least_s) for clock in others):
        return 1, max(clock.count for clock in others) + 1
    return None
