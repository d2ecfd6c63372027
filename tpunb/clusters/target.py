"""The small interface that every kind of cluster has."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from tpunb.clusters.ray_api import RayApi
from tpunb.hardware.shapes import Shape

# Called with a stage's name and detail when it begins, and again and again while it lasts.
OnStage = Callable[[str, str], None]


@dataclass(frozen=True)
class Growth:
    """How many more slices of a shape a cluster can add."""

    shape: Shape
    chips_per_host: int
    slices: int


class Target(abc.ABC):
    name: str

    @abc.abstractmethod
    def check(self) -> None:
        """Raises ClusterError if this target cannot be used."""

    @abc.abstractmethod
    def api(self) -> RayApi | None:
        """Ray's HTTP API, or None if the cluster is not running now."""

    @abc.abstractmethod
    def provide(
        self, job_id: str, shape: Shape, count: int, on_stage: OnStage
    ) -> contextlib.AbstractContextManager[RayApi]:
        """Makes the slices exist, where this kind of cluster can. Submit the job inside."""

    @abc.abstractmethod
    def driver_routes(self, node_address: str, port: int) -> list[tuple[str, int]]:
        """Where a driver that listens on the head's `port` may be reached from here."""

    def growth(self) -> list[Growth]:
        return []
