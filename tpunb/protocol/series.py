"""The points that `tpunb.log` recorded under one name, and how many series are stored. Pure."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgpack

MOST_SERIES = 100
MOST_POINTS = 10_000_000  # of a run, at 24 bytes each

Points = tuple[list[float], list[float]]  # steps and values


def _column() -> array[float]:
    return array("d")


@dataclass
class Series:
    steps: array[float] = field(default_factory=_column)
    values: array[float] = field(default_factory=_column)
    times: array[float] = field(default_factory=_column)

    @property
    def columns(self) -> tuple[array[float], ...]:
        return self.steps, self.values, self.times

    def rewind(self, step: float) -> None:
        """Drops the points from that step on, which a resumed run makes again."""
        kept = len(self.steps)
        while kept and self.steps[kept - 1] >= step:
            kept -= 1
        for column in self.columns:
            del column[kept:]

    def thinned(self, most: int, span: tuple[float, float] | None = None) -> Points:
        """About so many points. They keep both ends, the spikes, and the NaNs."""
        import numpy as np

        steps, values = np.frombuffer(self.steps), np.frombuffer(self.values)
        if span:
            inside = (steps >= span[0]) & (steps <= span[1])
            steps, values = steps[inside], values[inside]
        if len(steps) > most:
            width = -(-len(steps) // (most // 2))
            starts = np.arange(0, len(steps) - width + 1, width)
            rows, rest = values[: len(starts) * width].reshape(-1, width), starts[-1] + width
            tail = (
                [rest + values[rest:].argmin(), rest + values[rest:].argmax()]
                if rest < len(steps)
                else []
            )
            ends = np.array([0, len(steps) - 1, *tail])
            chosen = np.unique(
                np.concatenate([starts + rows.argmin(1), starts + rows.argmax(1), ends])
            )
            steps, values = steps[chosen], values[chosen]
        return steps.tolist(), values.tolist()


def pack(series: Mapping[str, Series]) -> bytes:
    """MessagePack: by name, the steps, values and Unix times, as little-endian float64."""
    assert sys.byteorder == "little"
    return bytes(
        msgpack.packb({n: [c.tobytes() for c in own.columns] for n, own in series.items()})
    )


def unpack(data: bytes) -> dict[str, Series]:
    return {n: Series(*(array("d", c) for c in own)) for n, own in msgpack.unpackb(data).items()}
