"""The chips' past, within fixed memory: each second of the last hour, and means for a day. Pure."""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_TIER_BYTES = 24 << 20
_HOUR_S, _DAY_S = 3600, 86400
_FINEST_MEAN_S = 30


class Frame(NamedTuple):
    time: float
    values: array[float]  # by metric, then by chip; NaN is a gap


class History:
    def __init__(self, width: int) -> None:
        rows = max(60, _TIER_BYTES // (4 * width or 1))
        self._mean_s = max(_FINEST_MEAN_S, math.ceil(_DAY_S / rows))
        self.recent: deque[Frame] = deque(maxlen=min(_HOUR_S, rows))
        self._means: deque[Frame] = deque(maxlen=_DAY_S // self._mean_s)
        self._width = width
        self._begin_mean()

    def add(self, time: float, values: Sequence[float]) -> None:
        self.recent.append(Frame(time, array("f", values)))
        self._times.append(time)
        for column, value in enumerate(values):
            if value == value:
                self._sums[column] += value
                self._counts[column] += 1
        if len(self._times) == self._mean_s:
            pairs = zip(self._sums, self._counts, strict=True)
            means = array("f", [total / count if count else math.nan for total, count in pairs])
            self._means.append(Frame(self._times[len(self._times) // 2], means))
            self._begin_mean()

    def since(self, time: float, most: int | None = None) -> list[Frame]:
        """The frames after `time`, oldest first. Means stand in where seconds are gone."""
        frames: list[Frame] = []
        for tier in (self.recent, self._means):
            for frame in reversed(tier):
                if frame.time <= time or len(frames) == most:
                    return frames[::-1]
                if not frames or frame.time < frames[-1].time:
                    frames.append(frame)
        return frames[::-1]

    def _begin_mean(self) -> None:
        self._times: list[float] = []
        self._sums, self._counts = [0.0] * self._width, [0] * self._width
