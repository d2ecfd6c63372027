"""Kernels on the cluster that a Ray job keeps: what a slice and a driver have in common."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from tpunb._util.hostsets import parse_hosts
from tpunb._util.units import MAX_DURATION_S, format_bytes, parse_duration
from tpunb.client.cells import OnOutput, RunningCell
from tpunb.client.connection import Call, Connection, SecretRefused
from tpunb.client.reserving import job, registry
from tpunb.client.reserving.options import Duration, background_request
from tpunb.client.reserving.ownership import check_owner
from tpunb.client.reserving.registry import SliceRecord
from tpunb.client.reserving.scaling import undo_growth
from tpunb.client.results import CellResult
from tpunb.client.stages import follow_stages, print_long_waits
from tpunb.client.transfer.requirements import install_request, on_the_hosts, without_hashes
from tpunb.client.transfer.stream import OnProgress, Transfer
from tpunb.client.transfer.sync import SyncedFolder, find_root, locate
from tpunb.client.transfer.upload import upload_files
from tpunb.clusters.slice_jobs import live_slice_jobs
from tpunb.clusters.target import OnStage, Target
from tpunb.errors import CellError, ClusterError, SaveError, TpunbError, stopped
from tpunb.protocol import QUEUED_STEPS_STAGE, wire
from tpunb.protocol import messages as m
from tpunb.protocol.objects import Side

ANSWER_S = 10


class Remote:
    """Leaving a `with` block releases it."""

    size: str
    flag = ""  # what a magic needs on its line to mean this one

    def __init__(self, target: Target, record: SliceRecord, driver_url: str) -> None:
        self.name = record.name
        self.cluster_name = target.name
        self.job_id = record.job_id
        self._hosts: list[m.HostInfo] = []
        self._target, self._record, self._driver_url = target, record, driver_url
        self._control = Connection(driver_url, wire.CONTROL, record, self._diagnose)
        self._bulk = Connection(driver_url, wire.BULK, record, self._diagnose)
        self._control.on_ended = self._on_ended
        self._is_releasing = False
        self.caveat: str | None = None  # what its holder should be warned of
        self._overflow_path: str | None = None
        self._background: RunningCell | None = None
        self._synced = record.synced_folders()
        self._starts = self._revision = 0
        # Where this process's functions have their globals. The magics set the notebook's.
        self.side = Side(vars(sys.modules["__main__"]), "cloudpickle")
        self.on_progress: OnProgress | None = None  # of each transfer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def hosts(self) -> list[m.HostInfo]:
        """Each host's `index`, `address`, `device_ids` and more, by `jax.process_index()`."""
        return self._hosts or self.status().hosts

    @property
    def has_ended(self) -> bool:
        """Whether it is known to be gone. Unlike `is_held`, this asks nobody."""
        return self._control.ended is not None

    def is_held(self) -> bool:
        """Asks the cluster whether it is still held.

        Returns:
            False once it has ended. True for one that cannot be reached, which may still be held.

        Example:
            if not tpu_slice.is_held():
                tpu_slice = cluster.reserve("4x4 v6e")
        """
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
        cell = self.prepare(code, hosts, timeout, label, first_line, profile, resume)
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
        cell = self.prepare(code, hosts, timeout, label, first_line, None, resume, None, after)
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
        label: str | None,
        first_line: int,
        profile: str | None,
        resume: bool,
        watching: m.Watching | None = None,
        background: m.Background | None = None,
        argv: list[str] | None = None,
    ) -> RunningCell:
        """For the magics: a cell that has yet to be sent."""
        if background and (background.then or background.keep):
            self._require(1, "act when a cell ends")
            if (background.keep or background.then == "hibernate") and not self._keeping().store:
                raise SaveError(
                    "--keep and --then hibernate need a store, and this slice has none.",
                    "Run its %tpu_slice line again with --store gs://BUCKET, or a shared folder.",
                )
        if argv and not self._has(1):
            self.run(f"__import__('sys').argv, __file__ = {argv!r}, {argv[0]!r}")
        if watching and watching.show:
            self._require(1, "show only some hosts")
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
        if resume:
            self._keeping()
        request = (m.ResumableRun if resume else m.Run)(
            code=code,
            hosts=None if hosts is None else parse_hosts(hosts, len(self.hosts)),
            timeout_s=timeout_s,
            label=label,
            first_line=first_line,
            profile=profile,
            argv=argv if argv and self._has(1) else [],
            background=background if background and self._has(1) else None,
            watching=watching if watching and self._has(1) else None,
        )
        self._ship_changes()
        return RunningCell(self._control, Call(request), request)

    def push(self, /, **values: Any) -> None:
        """Sets variables on every host.

        Args:
            **values: The values, by the names that they get there.

        Example:
            tpu_slice.push(lr=0.1, sizes=[512, 256])
        """
        self._push(values)

    def scatter(self, /, **values: Any) -> None:
        """Gives host N item N of each value.

        Args:
            **values: By name: a list, tuple, range, array or `PerHost`, with an item for each host.

        Raises:
            TpunbError: A value does not have exactly one item for each host.

        Example:
            tpu_slice.scatter(seed=range(len(tpu_slice.hosts)))
        """
        self._push(values, scatter=True)

    def push_sharded(self, sharding: str, /, **values: Any) -> None:
        """Makes global JAX arrays, and sends each host only its parts.

        Args:
            sharding: An expression that the hosts evaluate: a `Sharding`, a pytree of them, or a
                `PartitionSpec` over their variable `mesh`.
            **values: Arrays or pytrees of arrays, by the names that they get there.

        Example:
            tpu_slice.run("import jax; mesh = jax.sharding.Mesh(jax.devices(), 'data')")
            tpu_slice.push_sharded("P('data')", batch=numpy.zeros((64, 128)))
        """
        self._push(values, sharding=sharding)

    def pull(self, name: str, host: str | int | Iterable[int] | None = None) -> Any:
        """Copies a variable from the hosts. A JAX array arrives whole, as NumPy.

        Args:
            name: The variable's name.
            host: Take only this host's value, or these hosts', as in `"0,2-3"`. By default all.

        Returns:
            The value, or a `PerHost` if it differs between those hosts or only some have it.

        Raises:
            TpunbError: None of those hosts has the variable.

        Example:
            loss = tpu_slice.pull("loss", host=0)
        """
        from tpunb.client.transfer.pull import pull_variable

        wanted = parse_hosts("all" if host is None else host, len(self.hosts))
        is_whole = host is None or self.status().state != "host lost"
        with self._transfer() as transfer:
            asked = range(len(self.hosts)) if is_whole else wanted
            variables = pull_variable(transfer, name, self.side, asked, wanted)
        value = variables.pop(name)
        self.side.namespace.update(variables)  # what a pulled function reads, if it is missing
        return value

    def sync(
        self, path: str | os.PathLike[str] = ".", *, exclude: Iterable[str] | str | None = None
    ) -> int:
        """Ships a folder or a file, and from now on its changes before each cell.

        The hosts can import its modules, and reload those that change. `.gitignore` is honoured.

        Args:
            path: The folder or file. By default the working folder.
            exclude: Patterns to leave out, as in a `.gitignore`. By default those given last.

        Returns:
            How many files were sent.

        Example:
            tpu_slice.sync("src")
        """
        root = find_root(path)
        if exclude is None:
            exclude = self._synced[root].exclude if root in self._synced else ()
        folder = SyncedFolder(root, Path.cwd(), [exclude] if isinstance(exclude, str) else exclude)
        sent = folder.ship_changes(self._transfer)
        self._synced[folder.root] = folder
        self._remember_synced()
        return sent

    @property
    def synced(self) -> list[Path]:
        """The folders and files whose changes are shipped before each cell."""
        return list(self._synced)

    def unsync(self, path: str | os.PathLike[str] | None = None) -> None:
        """Stops shipping changes. The hosts keep what they have.

        Args:
            path: A path that was given to `sync`. By default all of them.

        Example:
            tpu_slice.unsync("src")
        """
        for root in self.synced if path is None else [locate(path)]:
            self._synced.pop(root, None)
        self._remember_synced()

    def upload(self, path: str | os.PathLike[str], to: str | None = None) -> list[str]:
        """Copies a file or a folder of data to every host's disk, once, whatever its size.

        Args:
            path: The file or folder here.
            to: The folder on the hosts to put it in. By default one below the working folder keeps
                its relative path, and any other goes at the top.

        Returns:
            Each file's path on the hosts.

        Example:
            tpu_slice.upload("data/train.npy")
        """
        self._require(1, "take uploads")
        with self._transfer() as transfer:
            return upload_files(transfer, locate(path), to)

    def fetch(
        self,
        path: str | os.PathLike[str],
        to: str | os.PathLike[str] = ".",
        *,
        hosts: str | int | Iterable[int] | None = None,
        overwrite: bool = False,
    ) -> list[Path]:
        """Copies files from the hosts. One that differs between them lands under `host-N/`.

        Args:
            path: A file, a folder or a glob on the hosts.
            to: The folder here to write into.
            hosts: Only these hosts, as in `2`, `[0, 2]` or `"0,2-3"`. By default all.
            overwrite: Replace files here that differ.

        Returns:
            The files that were written.

        Raises:
            TpunbError: No file matches, or one here would change without `overwrite`.

        Example:
            files = tpu_slice.fetch("logs/*.txt", to="results", hosts=0)
        """
        from tpunb.client.transfer.fetch import fetch_files

        chosen = parse_hosts("all" if hosts is None else hosts, len(self.hosts))
        with self._transfer() as transfer:
            return fetch_files(transfer, os.fspath(path), chosen, Path(to).expanduser(), overwrite)

    def pip(self, *arguments: str, on_stage: OnStage | None = None) -> m.Installed:
        """Installs packages on every host, or on none, into a folder that goes with the slice.

        Args:
            *arguments: The words after `pip install`: packages and pip's options. A file that
                `-r` or `-c` names is one here, and a project or a wheel must be synced.
            on_stage: Follows progress, as for `Cluster.reserve`.

        Returns:
            The `pins` that were installed, and the `stale` modules: those that were imported
            already, and need a `restart` to change.

        Example:
            tpu_slice.pip("optax", "einops>=0.8").pins
        """
        return self._install(install_request(arguments), on_stage or print_long_waits())

    def _install(self, request: m.Install, on_stage: OnStage) -> m.Installed:
        request = on_the_hosts(request, self._synced.values())
        if request.constraints or any(line.startswith("-e") for line in request.requirements):
            self._require(1, "take constraints or editable projects")
        call = Call(request if self._has(1) else without_hashes(request))
        self._ship_changes()
        try:
            return follow_stages(self._control.send(call), on_stage)
        except KeyboardInterrupt:
            self._control.ask(m.Interrupt(request=call.id), ANSWER_S)
            raise stopped("Stopped. Nothing was installed.") from None

    def ask(self, request: m.RequestBody, timeout_s: float = float("inf")) -> Any:
        """For the magics: the value that the driver or a kernel answers with."""
        return getattr(self._control.ask(request, timeout_s), "value", None)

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

    def status(self) -> m.Status:
        """Asks how it is doing. This does not count as activity.

        Returns:
            Its `state`, such as `ready`, `running` or `out of step`, and its `held_s`,
            `idle_limit_s`, `idle_left_s` and `hosts`.

        Example:
            minutes_left = tpu_slice.status().idle_left_s / 60
        """
        status = self._control.ask(m.GetStatus(), ANSWER_S)
        assert isinstance(status, m.Status)
        self._note(status)
        return status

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
        self._is_releasing = True
        if not self._control.ended:
            # The driver answers by ending, which raises. If it cannot be asked, Ray ends it.
            try:
                self._control.ask(m.Release(), ANSWER_S)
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

    def extend(self, by: Duration) -> None:
        """Lengthens the idle limit, up to 7 days, and starts its count again.

        Args:
            by: How much to add: text like `30m`, or seconds.

        Example:
            tpu_slice.extend("2h")
        """
        by_s = parse_duration(by, "by")
        if self._has(1):
            self._control.ask(m.Extend(by_s=by_s), ANSWER_S)
            return
        limit_s = min(MAX_DURATION_S, self.status().idle_limit_s + by_s)
        self._control.ask(m.Reserve(wait_s=0, idle_s=limit_s), ANSWER_S)

    def detach(self) -> None:
        """Disconnects, and leaves it held until it is released or its idle limit runs out.

        Example:
            tpu_slice.detach()
        """
        self._control.close()
        self._bulk.close()

    def _follow(self, request: m.Reserve, on_stage: OnStage) -> None:
        if (terms := request.terms) and not self.status().revision:
            if terms.budget or terms.max_s or terms.is_price_given:
                self._require(1, "keep to a price, a budget or a time limit")
            request = request.model_copy(update={"terms": None})
        self._note(follow_stages(self._control.send(Call(request)), self._watching(on_stage)))

    def _has(self, revision: int) -> bool:
        return bool(self.hosts) and self._revision >= revision

    def _require(self, revision: int, ability: str) -> None:
        if self.hosts and not self._has(revision):
            raise TpunbError(
                f"This slice was reserved by an earlier tpunb, which cannot {ability}.",
                "Hibernate it or pull what you need, and reserve it again.",
            )

    def _keeping(self) -> m.Keeping:
        if (keeping := self.status().keeping) is None:
            raise SaveError(
                "This slice was reserved by an earlier tpunb, which cannot save.",
                "Pull what you need, release it, and reserve a new one.",
            )
        return keeping

    def _watching(self, on_stage: OnStage) -> OnStage:
        return on_stage

    def _note(self, status: m.Status) -> None:
        if status.starts != self._starts:
            for folder in self._synced.values():
                folder.forget()
        self._hosts, self._starts, self._revision = status.hosts, status.starts, status.revision

    def _push(self, values: dict[str, Any], **how: Any) -> None:
        from tpunb.client.transfer.push import push_variables

        self._ship_changes()  # an object's class may be in a synced module
        with self._transfer() as transfer:
            push_variables(transfer, values, self.side, self.hosts, **how)

    def _ship_changes(self) -> None:
        for folder in self._synced.values():
            folder.ship_changes(self._transfer)

    def _remember_synced(self) -> None:
        """Or the hosts would go on with old code after a restart of the notebook's kernel."""
        self._record.note_synced(self._synced.values())
        registry.update(self._record)

    def _transfer(self) -> Transfer:
        if self._control.ended:
            raise self._control.ended.with_traceback(None)
        return Transfer(self._bulk, self.on_progress)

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

    def _ask_in_bulk(self, request: m.RequestBody) -> m.Reply:
        if self._control.ended:
            raise self._control.ended.with_traceback(None)
        return self._bulk.ask(request)

    def _diagnose(self) -> TpunbError | None:
        try:
            return job.why_gone(self._target, self._record)
        except ClusterError:
            return None
