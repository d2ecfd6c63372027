"""Tells an emulator that is slow to start from one that is stuck."""

from __future__ import annotations

import contextlib
import os
import time

import psutil

from tpunb._util.sweeper import find_marked
from tpunb._util.units import format_duration
from tpunb.errors import ClusterError

STALLED_S = 120.0
_LOOK_S = 5
_GROWTH_BYTES = 4 << 20


class StartProgress:
    """Starting is mostly importing, which takes memory. Idle Ray uses CPU time too, but no more."""

    def __init__(self, mark: str) -> None:
        self._mark, self._stage, self._memory = mark, "", 0
        self._progress_at = self._looked_at = time.monotonic()

    def check(self, stage: str) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._progress_at, self._looked_at = stage, now, now
        if now - self._looked_at < min(_LOOK_S, STALLED_S):
            return
        self._looked_at = now
        if (memory := self._memory_in_use()) > self._memory + _GROWTH_BYTES:
            self._memory, self._progress_at = memory, now
        elif now - self._progress_at > STALLED_S:
            raise ClusterError(
                f"The emulator made no progress for {format_duration(STALLED_S)} at: {stage}.",
                f"This machine's load is {os.getloadavg()[0]:.0f} on {os.cpu_count()} cores.",
                "Close what keeps it busy, run: tpunb emulate --stop, and try again.",
            )

    def _memory_in_use(self) -> int:
        total = 0
        for process in find_marked(self._mark):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total
