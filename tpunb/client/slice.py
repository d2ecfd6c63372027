"""A held slice."""

from __future__ import annotations

import contextlib
import keyword
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpunb.client import job, registry
from tpunb.client.cells import OnOutput, RunningCell
from tpunb.client.connection import Call, Connection, SecretRefused
from tpunb.client.growing import undo_growth, watch_growth
from tpunb.client.options import Duration
from tpunb.client.ownership import check_owner
from tpunb.client.registry import SliceRecord
from tpunb.client.results import CellResult, PerHost
from tpunb.client.stages import follow_stages, print_long_waits
from tpunb.clusters.slice_jobs import live_slice_jobs
from tpunb.clusters.target import OnStage, Target
from tpunb.errors import CellError, ClusterError, TpunbError, stopped
from tpunb.hardware.parsing import parse_shape
from tpunb.hostsets import parse_hosts
from tpunb.protocol import messages as m
from tpunb.protocol import wire
from tpunb.protocol.values import dump_value, load_value
from tpunb.units import format_bytes, parse_duration

if TYPE_CHECKING:
    from tpunb.client.metrics import MetricsHistory

_ANSWER_S = 10


class Slice:
    """Made by `Cluster.reserve`. Leaving a `with` block releases it."""

    def __init__(self, target: Target, record: SliceRecord, driver_url: str) -> None:
        self.name = record.name
        self.shape = parse_shape(record.shape)
        self.slices = record.slices
        self.cluster_name = target.name
        self.job_id = record.job_id
        self.hosts: list[m.HostInfo] = []  # by jax.process_index()
        self._target, self._record, self._driver_url = target, record, driver_url
        self._control = Connection(driver_url, wire.CONTROL, record, self._diagnose)
        self._bulk = Connection(driver_url, wire.BULK, record, self._diagnose)
        self._control.on_ended = self._on_ended
        self._is_releasing = False
        self.caveat: str | None = None  # what its holder should be warned of
        self._overflow_path: str | None = None
        self._background: RunningCell | None = None

    def __repr__(self) -> str:
        emulated = ", emulated" if self.emulated else ""
        return f"<Slice {self.name}: {self.size} on {self.cluster_name}{emulated}>"

    def __enter__(self) -> Slice:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def emulated(self) -> bool:
        return any(host.emulated for host in self.hosts)

    @property
    def size(self) -> str:
        """`4x4 v6e`, or `2 × 4x4 v6e`."""
        return f"{self.slices} × {self.shape}" if self.slices > 1 else str(self.shape)

    @property
    def has_ended(self) -> bool:
        """Whether it is known to be gone. Unlike `is_held`, this asks nobody."""
        return self._control.ended is not None

    def is_held(self) -> bool:
        """False once the slice has ended. One that cannot be reached may still be held."""
        return not (self._control.ended or self._diagnose())

    def run(
        self,
        code: str,
        *,
        hosts: str | int | Iterable[int] | None = None,
        timeout: Duration | None = None,
        on_output: OnOutput | None = None,
        label: str | None = None,
        first_line: int = 1,
    ) -> CellResult:
        """Runs `code` on every host, or on `hosts`. Raises CellError if any host raises.

        `on_output` gets the merged output as it arrives. Tracebacks call the code `label`, and
        count its lines from `first_line`.
        """
        cell = self._prepare(code, hosts, timeout, label, first_line)
        cell.on_output = on_output
        return self._await(cell)

    def start(
        self,
        code: str,
        *,
        hosts: str | int | Iterable[int] | None = None,
        timeout: Duration | None = None,
        label: str | None = None,
        first_line: int = 1,
        follow: Callable[[RunningCell], None] = RunningCell.follow_in_background,
    ) -> RunningCell:
        """As `run`, but returns at once. `follow` must call the cell's `follow_in_background`."""
        cell = self._background = self._prepare(code, hosts, timeout, label, first_line)
        follow(cell)
        return cell

    def wait(self) -> CellResult | None:
        """Joins the cell that was started last or is still running. None if there is none."""
        self.rejoin()
        cell, self._background = self._background, None
        return self._await(cell) if cell else None

    def rejoin(self) -> tuple[RunningCell, m.LatestCell] | None:
        """A cell that this process is not following, and whose end no client has seen."""
        if self._background and not self._background.done:
            return None
        self._control.acknowledge()
        if not (latest := self.status().latest_cell):
            return None
        # A connection of its own, since it starts from earlier events.
        connection = Connection(
            self._driver_url, wire.CONTROL, self._record, self._diagnose, latest.unseen_from
        )
        self._background = RunningCell(connection, Call(m.Join(), latest.request), latest.run)
        return self._background, latest

    def stacks(self) -> dict[int, str]:
        """Where each host's cell is now, even if it hangs. Empty text for an idle host."""
        reply = self._control.ask(m.GetStacks(), _ANSWER_S)
        assert isinstance(reply, m.Stacks)
        return reply.by_host

    def _await(self, cell: RunningCell) -> CellResult:
        try:
            return cell.wait()
        finally:
            self._overflow_path = cell.overflow_path or self._overflow_path

    def _prepare(
        self,
        code: str,
        hosts: str | int | Iterable[int] | None,
        timeout: Duration | None,
        label: str | None,
        first_line: int,
    ) -> RunningCell:
        if (size := len(code.encode(errors="backslashreplace"))) > wire.MAX_CODE_BYTES:
            raise CellError(
                f"The cell is {format_bytes(size)}, over the limit of "
                f"{format_bytes(wire.MAX_CODE_BYTES)}.",
                "Send data with push, not as source text.",
            )
        timeout_s = None
        if timeout is not None:
            timeout_s = parse_duration(timeout, "--timeout", bare_is_seconds=True)
            if timeout_s == 0:
                raise TpunbError(
                    "--timeout 0 would stop the cell at once.", "Leave it out for none."
                )
        request = m.Run(
            code=code,
            hosts=None if hosts is None else parse_hosts(hosts, len(self.hosts)),
            timeout_s=timeout_s,
            label=label,
            first_line=first_line,
        )
        return RunningCell(self._control, Call(request), request)

    def push(self, /, **values: Any) -> None:
        """Sets variables on every host. Takes plain data and NumPy arrays."""
        for name in values:
            if not name.isidentifier() or keyword.iskeyword(name):
                raise TpunbError(f"{name!r} cannot name a variable.")
        self._transfer(m.Push(values=dump_value(values)))

    def pull(self, name: str) -> Any:
        """A variable's value, or a PerHost if it differs between hosts."""
        reply = self._transfer(m.Pull(name=name))
        assert isinstance(reply, m.Pulled)
        if len(reply.variants) == 1:
            return load_value(reply.variants[0][1])
        by_host = sorted((host, data) for hosts, data in reply.variants for host in hosts)
        return PerHost((host, load_value(data)) for host, data in by_host)

    def save_overflow(self, path: str | os.PathLike[str]) -> Path:
        """Copies here the output that the latest cell to pass the limit did not show."""
        if self._overflow_path is None:
            raise TpunbError("No cell's output has passed the limit.")
        with contextlib.ExitStack() as stack:
            file = None
            while True:
                offset = file.tell() if file else 0
                chunk = self._transfer(m.ReadOverflow(path=self._overflow_path, offset=offset))
                assert isinstance(chunk, m.Chunk)
                file = file or stack.enter_context(open(path, "wb"))
                if not file.write(chunk.data):
                    return Path(path)

    def status(self) -> m.Status:
        """Does not count as activity."""
        status = self._control.ask(m.GetStatus(), _ANSWER_S)
        assert isinstance(status, m.Status)
        self.hosts = status.hosts
        return status

    def metrics(self) -> list[dict[str, Any]]:
        """The latest record for each chip. An unknown is None, with its reason in `gaps`."""
        return self._history(m.GetMetrics(most_frames=1)).latest()

    def metrics_history(self, last: Duration | None = None) -> MetricsHistory:
        """Each second of the last hour, and means for the day before. `last` shortens it."""
        since = 0.0
        if last is not None:  # by the head's clock, which need not be ours
            now = max(self.read_metrics(most_frames=1).times, default=time.time())
            since = now - parse_duration(last, "last", bare_is_seconds=True)
        return self._history(m.GetMetrics(since=since))

    def read_metrics(self, since: float = 0, most_frames: int | None = None) -> m.Metrics:
        """The driver's report as it crosses the wire, for views that append to what they have."""
        request = m.GetMetrics(since=since, most_frames=most_frames)
        report = self._control.ask(request, _ANSWER_S)
        assert isinstance(report, m.Metrics)
        return report

    def _history(self, request: m.GetMetrics) -> MetricsHistory:
        from tpunb.client.metrics import MetricsHistory, chips_of

        hosts, report = self.status().hosts, self._transfer(request)
        assert isinstance(report, m.Metrics)
        return MetricsHistory(chips_of(self.shape, hosts), report)

    def restart(self, *, clear: bool = False, on_stage: OnStage | None = None) -> m.Restored:
        """Fresh kernels on the same slice. Returns what was `kept`, and what was `lost` and why."""
        call, is_waiting = Call(m.Restart(keep=not clear)), False

        def watch(name: str, detail: str) -> None:
            nonlocal is_waiting
            is_waiting = name.startswith("Waiting")
            report(name, detail)

        report = watch_growth(self._target, self.shape, on_stage or print_long_waits())
        self._background = None
        try:
            status = follow_stages(self._control.send(call), watch)
        except KeyboardInterrupt:
            if not is_waiting:
                raise stopped("The restart goes on, and the next cell will wait for it.") from None
            self._control.ask(m.Interrupt(request=call.id), _ANSWER_S)
            raise stopped("Stopped waiting for a slice. %tpu_restart tries again.") from None
        self.hosts = status.hosts
        assert status.restored is not None
        return status.restored

    def release(self) -> None:
        """Gives the slice back and waits until its chips are free. Twice is harmless."""
        self._is_releasing = True
        if not self._control.ended:
            # The driver answers by ending, which raises. If it cannot be asked, Ray ends it.
            try:
                self._control.ask(m.Release(), _ANSWER_S)
            except SecretRefused:
                self._check_still_mine()
            except TpunbError:
                pass
        if (api := self._target.api()) and not (
            self._control.ended and job.wait_for_end(api, self.job_id)
        ):
            job.stop(api, self.job_id)
        registry.forget(self._record)
        undo_growth(self._target)
        self.detach()
        self._control.ended = self._control.ended or job.ended_error(
            self._record, "it was released"
        )

    def detach(self) -> None:
        """Disconnects and leaves the slice held."""
        self._control.close()
        self._bulk.close()

    def _follow(self, request: m.Reserve, on_stage: OnStage) -> None:
        request = request.model_copy(update={"awaited": self._target.awaited_hosts(self.shape)})
        on_stage = watch_growth(self._target, self.shape, on_stage)
        self.hosts = follow_stages(self._control.send(Call(request)), on_stage).hosts
        self.caveat = self._target.caveat(self.shape)

    def _on_ended(self, _reason: str) -> None:
        def tidy() -> None:
            with contextlib.suppress(TpunbError):
                if (api := self._target.api()) and job.wait_for_end(api, self.job_id):
                    undo_growth(self._target)

        if not self._is_releasing and self._target.name != "local":
            threading.Thread(target=tidy, name="tpunb-shrink", daemon=True).start()

    def _check_still_mine(self) -> None:
        api = self._target.api()
        for found in live_slice_jobs(api.jobs() if api else []):
            if found.job_id == self.job_id:
                check_owner(found, False, "release it")

    def _transfer(self, request: m.RequestBody) -> m.Reply:
        if self._control.ended:
            raise self._control.ended.with_traceback(None)
        return self._bulk.ask(request)

    def _diagnose(self) -> TpunbError | None:
        try:
            return job.why_gone(self._target, self._record)
        except ClusterError:
            return None
