"""The life of the slice's kernels: the first start, restarts, and what is measured meanwhile."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import Callable

from tpunb import fallback
from tpunb.driver.head import HeadSeat
from tpunb.driver.hosts import HostEvent, Hosts
from tpunb.driver.packages import Packages
from tpunb.driver.recorder import Recorder
from tpunb.driver.reserve import Demand, OnStage, Reservation
from tpunb.driver.runner import CellRunner
from tpunb.driver.sampling import keep_sampling
from tpunb.driver.seats import SliceSeats
from tpunb.driver.snapshot import Snapshot
from tpunb.driver.startup_settings import StartupSettings
from tpunb.driver.stopping import STALLED_S
from tpunb.errors import HostLostError, TpunbError
from tpunb.host.startup import OWNER_VARIABLE
from tpunb.protocol import messages as m
from tpunb.protocol.reports import describe_restored


class Kernels:
    def __init__(
        self,
        demand: Demand,
        on_stage: OnStage,
        on_activity: Callable[[], None],
        on_comm: Callable[[m.Comm], None],
    ) -> None:
        self.reservation = Reservation(demand)
        self._on_stage, self._on_activity = on_stage, on_activity
        self._on_comm = on_comm
        self._sampling: asyncio.Task[None] | None = None
        self._snapshot: Snapshot | None = None  # taken, and yet to be restored
        self._has_chips = demand.shape is not None
        seats = SliceSeats(self.reservation) if self._has_chips else HeadSeat()
        self.hosts = Hosts(seats, self._on_events)
        self.runner = CellRunner(self.hosts)
        self.recorder = Recorder([])
        self.packages = Packages(self.hosts, on_stage)
        self.comm_keys: dict[str, str] = {}  # by host 0's id: what every host calls that widget
        self.turn = asyncio.Lock()  # cells and restarts take turns
        self.env = {OWNER_VARIABLE: demand.holder.rpartition(" (")[0]}
        self.settings = StartupSettings()
        fallback.warn_through(self.runner.warn)
        self.starts = 0
        self.is_restarting = self.is_installing = False

    @property
    def state(self) -> m.State:
        if self.is_restarting:
            return "restarting"
        if self.runner.loss:
            return "host lost"
        if self.runner.out_of_step or self.runner.halted:
            return "out of step"
        return "running" if self.runner.cell else "ready"

    async def start(self, install: m.Install | None = None) -> None:
        if not await self.reservation.is_intact():
            self.hosts.seats.dismiss()
            self.reservation.release()
            await self.reservation.acquire(self._on_stage, again=self.starts > 0)
        if not self.hosts.seats.links:
            await self.hosts.seats.fill(self._on_stage)
            await self.packages.repeat(self.env)
        if install:
            await self.packages.install(install, self.env)
        await self.hosts.start(lambda host: {**self.env, **self.settings.of(host)}, self._on_stage)
        self.settings.accept()
        self.runner.reset()
        self.comm_keys.clear()
        self.starts += 1
        if self._sampling is None and self._has_chips:
            self.recorder = Recorder([host.info for host in self.hosts.by_index])
            self._sampling = asyncio.create_task(keep_sampling(self.hosts, self.recorder))
        self.recorder.forget_launches()

    async def restart(self, keep: bool) -> m.Restored:
        if keep and not self._has_chips and not self.runner.loss:
            raise TpunbError("A driver's variables cannot be kept.", "Add --clear to restart it.")
        await self._end_running_cell(gently=keep)
        async with self.turn:
            self.is_restarting = True
            try:
                if not keep:
                    self._snapshot = None
                elif self._snapshot is None:
                    snapshot = Snapshot(self.hosts)
                    await snapshot.take(self.runner, self._on_stage)
                    self._snapshot = snapshot
                refusal = await self._replace_kernels()
                snapshot, self._snapshot = self._snapshot or Snapshot(self.hosts), None
                restored = await snapshot.restore(self._on_stage)
                self.runner.names = {0: restored.kept}
                if refusal:
                    raise TpunbError(refusal, describe_restored(restored))
                return restored
            finally:
                self.is_restarting = False

    async def install(self, request: m.Install) -> m.Installed:
        if self.turn.locked():
            self._on_stage("Waiting for the running cell", "")
        async with self.turn:
            self.is_installing = True
            try:
                pins, modules = await self.packages.install(request, self.env)
            finally:
                self.is_installing = False
            answers = await self.hosts.ask_all("use_packages", modules)
        stale = {name for answer in answers if isinstance(answer, list) for name in answer}
        return m.Installed(pins=pins, stale=sorted(stale))

    async def close(self) -> None:
        if self._sampling:
            self._sampling.cancel()
        await self.hosts.stop()  # before the groups go, so the next holder finds the chips free
        self.reservation.release()
        self.runner.overflow.remove()

    async def _end_running_cell(self, gently: bool) -> None:
        if not (cell := self.runner.cell):
            return
        self._on_stage("Stopping the running cell", "")
        cell.show([m.Note(text="The slice is being restarted.")])
        if gently and not cell.is_stalled:
            cell.stop("interrupt")
            deadline = time.monotonic() + 6 * STALLED_S
            while self.runner.cell is cell and not cell.is_stalled and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        if self.runner.cell is cell:
            cell.stop("interrupt")
            cell.abort(grace_s=1 if gently else 0)

    async def _replace_kernels(self) -> str | None:
        """Returns why the settings from cells were dropped, if they were."""
        self._on_stage("Stopping the kernels", "")
        remedy = "Try %tpu_restart again, or give the slice back with %tpu_release."
        self.runner.loss = HostLostError("The restart was stopped half-way.", remedy)
        await self.hosts.stop()
        try:
            return await self._start_again()
        except TpunbError as error:
            with contextlib.suppress(TpunbError):
                await self.hosts.stop()
            self.runner.loss = HostLostError("The restart failed.", str(error), remedy)
            raise self.runner.loss from None

    async def _start_again(self) -> str | None:
        refusal = None
        try:
            await self.start()
        except TpunbError as error:
            # If the reservation is not intact, Ray had yet to notice that a node was gone.
            if await self.reservation.is_intact():
                if not (names := self.settings.reject()):
                    raise
                # XLA aborts on a mistyped flag, which must not cost the variables.
                refusal = f"JAX did not start with the new {', '.join(names)}, so that change "
                refusal += f"was dropped. {error}"
                await self.hosts.stop()
            await self.start()
        return refusal

    def _on_events(self, host: int, events: list[HostEvent]) -> None:
        for event in events:
            self._on_activity()
            if event[0] == "launched":
                self.recorder.note_launches(host, dict(event[2]))
            if event[0] == "setting":
                self.settings.note(host, *event[1:])
                continue
            if event[0] != "comm":
                self.runner.receive(host, event)
                continue
            _, kind, key, content, buffers = event
            if key:
                self.comm_keys[json.loads(content)["comm_id"]] = key
            self._on_comm(m.Comm(kind=kind, content=content, buffers=buffers))
