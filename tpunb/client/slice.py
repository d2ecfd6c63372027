"""A held slice."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Any

from tpunb._util.units import format_slices, parse_duration
from tpunb.client.attachment import ANSWER_S
from tpunb.client.checks import check_variables
from tpunb.client.reserving.options import Duration
from tpunb.client.reserving.registry import SliceRecord
from tpunb.client.reserving.scaling import watch_growth
from tpunb.client.saves.saving import Saving
from tpunb.clusters.target import OnStage, Target
from tpunb.errors import ClusterError
from tpunb.hardware.parsing import parse_shape
from tpunb.hardware.prices import Cost
from tpunb.hardware.shapes import Shape
from tpunb.protocol import messages as m
from tpunb.protocol import versions

if TYPE_CHECKING:
    from tpunb.client.metrics import MetricsHistory


def cost_of(shape: Shape, slices: int, status: m.Status) -> Cost:
    known = status.spending.model_dump(include={"idle_s", "price", "budget", "max_s"})
    emulated = any(host.emulated for host in status.hosts)
    return Cost(shape.chips * slices, status.held_s, emulated=emulated, **known)


class Slice(Saving):
    """A held slice, with a lasting Python namespace on each host.

    Made by `Cluster.reserve`; `tpunb.current()` is the magics'. Leaving a `with` block releases it.

    Attributes:
        name: What it is held as.
        shape: The `Shape` of one slice.
        slices: How many slices of that shape it joins.
        woken: What its reservation brought back from a save, as from `load`, or None.

    Example:
        with cluster.reserve("4x4 v6e") as tpu_slice:
            tpu_slice.push(lr=0.1)
            tpu_slice.run("print(lr)")
    """

    def __init__(self, target: Target, record: SliceRecord, driver_url: str) -> None:
        super().__init__(target, record, driver_url)
        self._take_up(record, driver_url)

    def __repr__(self) -> str:
        emulated = ", emulated" if any(host.emulated for host in self._hosts) else ""
        return f"<Slice {self.name}: {self.size} on {self.cluster_name}{emulated}>"

    @property
    def emulated(self) -> bool:
        """Whether CPU devices stand in for its chips."""
        return any(host.emulated for host in self.hosts)

    def check(self, *names: str) -> dict[str, str | None]:
        """Finds whether variables are equal on all hosts, replicated arrays included.

        It takes its turn like a cell. Only digests leave the hosts.

        Args:
            *names: The variables. Each can be a pytree.

        Returns:
            By name: None if it is equal, or else a sentence on the first leaf that is not, or on
            why it cannot be compared.

        Raises:
            TpunbError: No host has one of them.

        Example:
            assert not any(tpu_slice.check("params", "key").values())
        """
        return check_variables(self, names)

    def cost(self) -> Cost:
        """Estimates what it has cost so far.

        Returns:
            A `Cost`, which prints as a phrase.

        Example:
            print(tpu_slice.cost().dollars)
        """
        return cost_of(self.shape, self.slices, self.status())

    def metrics(self) -> list[dict[str, Any]]:
        """Reads the chips' latest measurements.

        Returns:
            A dict for each chip, as from `MetricsHistory.latest`. An unknown is None, with its
            reason in `gaps`.

        Example:
            for chip in tpu_slice.metrics():
                print(chip["chip"], chip.get("hbm_used"), chip["gaps"])
        """
        return self._history(m.GetMetrics(most_frames=1)).latest()

    def metrics_history(self, last: Duration | None = None) -> MetricsHistory:
        """Reads the chips' measurements: each second of up to an hour, and means for a day.

        Args:
            last: Only this much of the past: text like `10m`, or seconds. By default all.

        Returns:
            A `MetricsHistory`.

        Example:
            tpu_slice.metrics_history("10m").figure()
        """
        since = 0.0
        if last is not None:  # by the head's clock, which need not be ours
            now = max(self.read_metrics(most_frames=1).times, default=time.time())
            since = now - parse_duration(last, "last", bare_is_seconds=True)
        return self._history(m.GetMetrics(since=since))

    def read_metrics(self, since: float = 0, most_frames: int | None = None) -> m.Metrics:
        """The driver's report as it crosses the wire, for views that append to what they have."""
        request = m.GetMetrics(since=since, most_frames=most_frames)
        report = self._control.ask(request, ANSWER_S)
        assert isinstance(report, m.Metrics)
        return report

    def _take_up(self, record: SliceRecord, driver_url: str) -> None:
        super()._take_up(record, driver_url)
        self.shape = parse_shape(record.shape)
        self.slices = record.slices
        self.size = format_slices(self.shape, self.slices)

    def _history(self, request: m.GetMetrics) -> MetricsHistory:
        from tpunb.client.metrics import MetricsHistory, chips_of

        hosts, report = self.status().hosts, self._ask_in_bulk(request)
        assert isinstance(report, m.Metrics)
        return MetricsHistory(chips_of(self.shape, hosts), report)

    def _follow(self, request: m.Reserve, on_stage: OnStage) -> None:
        awaited = self._target.awaited_hosts(self.shape)
        super()._follow(request.model_copy(update={"awaited": awaited}), on_stage)
        caveats = [versions.jax_warning(host.jax_version for host in self.hosts)]
        with contextlib.suppress(ClusterError):  # no reason to give up what was waited for
            caveats.append(self._target.caveat(self.shape))
        self.caveat = " ".join(filter(None, caveats)) or None

    def _watching(self, on_stage: OnStage) -> OnStage:
        return watch_growth(self._target, self.shape, on_stage)
