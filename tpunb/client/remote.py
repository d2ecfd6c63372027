"""Kernels on the cluster that a Ray job keeps: what a slice and a driver have in common."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from tpunb._util.hostsets import parse_hosts
from tpunb._util.units import format_bytes, parse_duration
from tpunb.client.attachment import ANSWER_S
from tpunb.client.cells import OnOutput, RunningCell
from tpunb.client.connection import Call, Connection, SecretRefused
from tpunb.client.reserving import job, registry
from tpunb.client.reserving.options import Duration, background_request
from tpunb.client.reserving.ownership import check_owner
from tpunb.client.reserving.scaling import undo_growth
from tpunb.client.results import CellResult
from tpunb.client.stages import follow_stages, print_long_waits
from tpunb.client.transfer.moving import Moving
from tpunb.clusters.target import OnStage
from tpunb.errors import CellError, SaveError, TpunbError, stopped
from tpunb.protocol import QUEUED_STEPS_STAGE, wire
from tpunb.protocol import messages as m


class Remote(Moving):
    """Leaving a `with` block releases it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def run(
        self,
        code: str,
        *,
        hosts: str | int | Iterable[int] | None = None,
        timeout: Duration | None = None,
        on_output: OnOutput | None = None,
        label: str | None = None,
        first_line: int = 1,
        profile: str | None = None,
        resume: bool = False,
    ) -> CellResult:
        """Runs a cell on the hosts and waits for its end. A KeyboardInterrupt stops it.

        Args:
            code: The cell's source, up to 1 MiB. IPython's syntax works.
            hosts: Only these hosts, as in `2`, `[0, 2]` or `"0,2-3"`. By default all.
            timeout: Stop the cell and fail it after this long: text like `10m`, or seconds.
            on_output: Called with each list of merged pieces of output as it arrives.
            label: What tracebacks call the code.
            first_line: The number that tracebacks give its first line.
            profile: For `%%tpu_profile`: the name of a run to trace it as.
            resume: After a lost host, load the newest save and run the cell again, unattended.

        Returns:
            A `CellResult`, with each host's output. That output is not printed.

        Raises:
            CellError: A host raised, or the time ran out.
            OutOfStepError: The hosts did not all reach the same cross-host program.
            HostLostError: A host's kernel or node died.

        Example:
            result = tpu_slice.run("import jax; print(jax.process_index())")
            print(result.hosts[2].stdout)  # 2
        """
        cell = self.prepare(
            code, hosts, timeout, label=label, first_line=first_line, profile=profile, resume=resume
        )
        cell.on_output = on_output
        return self.finish(cell)

    def start(
        self,
        code: str,
        *,
        hosts: str | int | Iterable[int] | None = None,
        timeout: Duration | None = None,
        label: str | None = None,
        first_line: int = 1,
        follow: Callable[[RunningCell], None] = RunningCell.follow_in_background,
        resume: bool = False,
        then: str | None = None,
        keep: Iterable[str] | str = (),
    ) -> RunningCell:
        """Starts a cell as `run` does, but returns at once.

        Args:
            code: The cell's source.
            hosts: Only these hosts, as in `2`, `[0, 2]` or `"0,2-3"`. By default all.
            timeout: Stop the cell and fail it after this long: text like `10m`, or seconds.
            label: What tracebacks call the code.
            first_line: The number that tracebacks give its first line.
            follow: For the magics. It gets the cell, and must call its `follow_in_background`.
            resume: After a lost host, load the newest save and run the cell again, unattended.
            then: `hibernate` or `release`: what to do with the slice when the cell ends or fails.
            keep: Files, folders or globs on the hosts to put in the store first.

        Returns:
            The running cell, with `done`, `stop()` and `wait()`.

        Example:
            cell = tpu_slice.start("train()", timeout="2h")
            result = cell.wait()
        """
        after = background_request(then, keep)
        cell = self.prepare(
            code,
            hosts,
            timeout,
            label=label,
            first_line=first_line,
            resume=resume,
            background=after,
        )
        return self.launch(cell, follow)

    def launch(self, cell: RunningCell, follow: Callable[[RunningCell], None]) -> RunningCell:
        """For the magics: starts a cell from `prepare`."""
        self._background = cell
        if self.status().state in m.REFUSING_STATES:
            self._background = None
            cell.wait()  # for the driver's own reason
        follow(cell)
        return cell

    def wait(self) -> CellResult | None:
        """Joins the cell that was started last or is still running. It raises as `run` does.

        Returns:
            Its `CellResult`, or None if there is no such cell.

        Example:
            tpu_slice.start("train()")
            result = tpu_slice.wait()
        """
        self.rejoin()
        cell, self._background = self._background, None
        return self.finish(cell) if cell else None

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
        """Finds where each host's cell and threads are now, even if they hang.

        Returns:
            The stack as text, by host. It is empty for an idle host.

        Example:
            print(tpu_slice.stacks()[0])
        """
        reply = self._control.ask(m.GetStacks(), ANSWER_S)
        assert isinstance(reply, m.Stacks)
        return reply.by_host

    def finish(self, cell: RunningCell) -> CellResult:
        """For the magics: runs a cell from `prepare` to its end."""
        try:
            return cell.wait()
        finally:
            self._overflow_path = cell.overflow_path or self._overflow_path

    def prepare(
        self,
        code: str,
        hosts: str | int | Iterable[int] | None,
        timeout: Duration | None,
        label: str | None = None,
        first_line: int = 1,
        profile: str | None = None,
        resume: bool = False,
        watching: m.Watching | None = None,
        background: m.Background | None = None,
        argv: list[str] | None = None,
    ) -> RunningCell:
        """For the magics: a cell that has yet to be sent."""
        needs_store = background and (background.keep or background.then == "hibernate")
        if needs_store and not self.status().keeping.store:
            raise SaveError(
                "--keep and --then hibernate need a store, and this slice has none.",
                "Run its %tpu_slice line again with --store gs://BUCKET, or a shared folder.",
            )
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
        request = (m.ResumableRun if resume else m.Run)(
            code=code,
            hosts=None if hosts is None else parse_hosts(hosts, len(self.hosts)),
            timeout_s=timeout_s,
            label=label,
            first_line=first_line,
            profile=profile,
            argv=argv or [],
            background=background,
            watching=watching,
        )
        self._ship_changes()
        return RunningCell(self._control, Call(request), request)

    def read_curves(self, run: str, most: int, span: tuple[float, float] | None = None) -> m.Curves:
        """For views: a run's series, thinned by the driver."""
        curves = self._control.ask(m.GetCurves(run=run, most=most, span=span), ANSWER_S)
        assert isinstance(curves, m.Curves)
        return curves

    def read_series(self, run: str) -> bytes:
        """For exports: all of a run's series, packed."""
        chunk = self._ask_in_bulk(m.ReadSeries(run=run))
        assert isinstance(chunk, m.Chunk)
        return chunk.data

    def relay_comms(self, on_comm: Callable[[m.Comm], None]) -> Callable[[m.CommInput], object]:
        """For the magics: connects the hosts' widgets. Returns the way back."""
        self._control.on_comm = on_comm
        return lambda message: self._control.send(Call(message))

    def save_overflow(self, path: str | os.PathLike[str]) -> Path:
        """Copies here the output that a cell did not show, because it passed the limit.

        That is the latest such cell that this object's `run` or `wait` saw end.

        Args:
            path: The file to write. It is replaced if it exists.

        Returns:
            That file's path.

        Raises:
            TpunbError: No cell's output has passed the limit.

        Example:
            tpu_slice.save_overflow("rest.log")
        """
        if self._overflow_path is None:
            raise TpunbError("No cell's output has passed the limit.")
        with contextlib.ExitStack() as stack:
            file = None
            while True:
                offset = file.tell() if file else 0
                chunk = self._ask_in_bulk(m.ReadOverflow(path=self._overflow_path, offset=offset))
                assert isinstance(chunk, m.Chunk)
                file = file or stack.enter_context(open(path, "wb"))
                if not file.write(chunk.data):
                    return Path(path)

    def restart(self, *, clear: bool = False, on_stage: OnStage | None = None) -> m.Restored:
        """Starts fresh kernels on the same slice, and brings the variables back.

        It stops a cell that is running. After a lost host, it loads the newest save.

        Args:
            clear: Drop the variables. A `Driver` needs this, since it cannot keep them.
            on_stage: Follows progress, as for `Cluster.reserve`.

        Returns:
            The names that were `kept`, and those that were `lost`, with the reason for each.

        Example:
            for name, reason in tpu_slice.restart().lost.items():
                print(name, reason)
        """
        call, stage = Call(m.Restart(keep=not clear)), ""

        def watch(name: str, detail: str) -> None:
            nonlocal stage
            report(stage := name, detail)

        report = self._watching(on_stage or print_long_waits())
        self._background = None
        try:
            status = follow_stages(self._control.send(call), watch)
        except KeyboardInterrupt:
            if not stage.startswith("Waiting"):
                raise stopped("The restart goes on, and the next cell will wait for it.") from None
            self._control.ask(m.Interrupt(request=call.id), ANSWER_S)
            if stage == QUEUED_STEPS_STAGE:
                raise stopped(
                    "Stopped, and nothing was restarted. If the next line is %tpu_restart again, "
                    "it leaves out what is still being computed."
                ) from None
            raise stopped("Stopped waiting for a slice. %tpu_restart tries again.") from None
        self._note(status)
        assert status.restored is not None
        return status.restored

    def release(self) -> None:
        """Gives the slice back and waits until its chips are free, or ends the driver.

        Its variables and working folders go with it. Twice is harmless.

        Example:
            tpu_slice.release()
        """
        self._release("release")

    def _release(self, cause: m.Release) -> bool:
        """Returns whether Ray had to end it, since its driver did not."""
        self._is_releasing = True
        while not self._control.ended:
            # The driver answers by ending, which raises.
            try:
                self._control.ask(m.End(cause=cause), ANSWER_S)
            except SecretRefused:
                self._check_still_mine()
            except TpunbError:
                pass
            if cause == "release" or not self._is_making_last_save():
                break
        had_to_be_stopped = not self._control.ended
        self._see_chips_free()
        return had_to_be_stopped

    def _is_making_last_save(self) -> bool:
        """As at a limit, which the end of a `with` block must not cut short."""
        with contextlib.suppress(TpunbError):
            status = self._control.ask(m.GetStatus(), ANSWER_S)
            return isinstance(status, m.Status) and status.state in ("saving", "ending")
        return False

    def _see_chips_free(self) -> None:
        api = self._target.api()
        if api and not (self._control.ended and job.wait_for_end(api, self.job_id)):
            job.stop(api, self.job_id)
        registry.forget(self._record)
        undo_growth(self._target)
        self.detach()
        if not self._control.ended:
            self._control.ended = job.ended_error(self._record, m.Ended(reason="it was released"))

    def extend(self, by: Duration) -> None:
        """Lengthens the idle limit, up to 7 days, and starts its count again.

        Args:
            by: How much to add: text like `30m`, or seconds.

        Example:
            tpu_slice.extend("2h")
        """
        self._control.ask(m.Extend(by_s=parse_duration(by, "by")), ANSWER_S)

    def _follow(self, request: m.Reserve, on_stage: OnStage) -> None:
        self._note(follow_stages(self._control.send(Call(request)), self._watching(on_stage)))

    def _watching(self, on_stage: OnStage) -> OnStage:
        return on_stage

    def _check_still_mine(self) -> None:
        for found in job.live_on(self._target):
            if found.job_id == self.job_id:
                check_owner(found, False, "release it")
