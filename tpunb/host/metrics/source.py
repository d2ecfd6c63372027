"""What every source of metrics has in common."""

from __future__ import annotations

import abc
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from tpunb.protocol.metrics import METRICS, Reading


@dataclass(frozen=True)
class HostChips:
    count: int
    devices_per_chip: int

    def per_chip(self, metric: str, by_id: Mapping[int, float]) -> list[float] | str:
        """Ids may count across the slice, or from zero, so they are matched by sorted position."""
        values = [by_id[key] for key in sorted(by_id)]
        if len(values) == self.count:
            return values
        if len(values) == self.count * self.devices_per_chip:
            combine = sum if METRICS[metric].unit == "bytes" else statistics.fmean
            size = self.devices_per_chip
            return [combine(values[start : start + size]) for start in range(0, len(values), size)]
        return f"{len(values)} values for {self.count} chips" if values else "not reported"


class Unavailable(Exception):
    """The source has nothing now. The message says why."""


class Source(abc.ABC):
    name: str
    metrics: tuple[str, ...]
    period_s = 1.0

    @abc.abstractmethod
    async def read(self) -> Reading: ...

    async def close(self) -> None:  # noqa: B027
        """Lets go of any connection."""
