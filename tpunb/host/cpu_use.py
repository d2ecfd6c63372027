"""Tells a kernel that computes from one that waits. The runtime's threads can spin in either."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection

import psutil

_PERIOD_S = 2  # listing children reads the whole process table
_BUSY_SHARE = 0.2  # of one core


class CpuUse:
    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._used_s: dict[int, float] = {}
        self._at = time.monotonic()

    def was_busy(self, python_threads: Collection[int]) -> bool:
        """Since it was last measured, which is at most every two seconds."""
        if (passed_s := time.monotonic() - self._at) < _PERIOD_S:
            return False
        used_s = {-1: sum(self._process.cpu_times()[2:4])}  # the children that have ended
        for thread in self._process.threads():
            if thread.id in python_threads or thread.id == self._process.pid:
                used_s[thread.id] = thread.user_time + thread.system_time
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                used_s[child.pid] = sum(child.cpu_times()[:4])
        before, self._used_s, self._at = self._used_s, used_s, time.monotonic()
        spent_s = sum(max(0, now - before.get(key, 0)) for key, now in used_s.items())
        return bool(before) and spent_s > _BUSY_SHARE * passed_s
