"""The saves that nobody asks for: now and then, before an idle slice goes, and on notice."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from tpunb._util.hostsets import name_hosts
from tpunb._util.waiting import within
from tpunb.driver.hosts.kernels import Kernels
from tpunb.driver.saves.keeper import GIVE_UP_S, Keeper
from tpunb.driver.state import Action, Answer, Event, State
from tpunb.errors import HostLostError, SaveError, TpunbError
from tpunb.protocol import save_calls as calls
from tpunb.protocol.messages import ResumableRun
from tpunb.protocol.saves import Why

_log = logging.getLogger(__name__)
RESUMABLE_AUTOSAVE_S = 600
RETRY_FOR_S = 600
_LOOK_S = 0.25
_NOTICE_LOOK_S = 1


class Unattended:
    def __init__(self, kernels: Kernels, keeper: Keeper, notify: Callable[[str], None]) -> None:
        self._kernels, self._keeper = kernels, keeper
        self._hosts, self._gate, self._runner = kernels.hosts, kernels.gate, kernels.runner
        self._notify = notify
        self._tasks: list[asyncio.Task[None]] = []
        self._catching = self._noticed = 0  # the start of the kernels that these were done for

    def start(self) -> None:
        watchers = (self._keep_autosaving, self._keep_listening)
        self._tasks = self._tasks or [asyncio.create_task(watch()) for watch in watchers]

    async def stop(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def save_before_end(self, why: Why) -> str:
        """How that went, to follow "it was idle for 1 h"."""
        await self.stop()  # an autosave may be waiting for a step that never ends
        try:
            return await self._keep_trying(why)
        finally:
            self.start()

    async def _keep_trying(self, why: Why) -> str:
        keeper, retry_until, pause_s = self._keeper, time.monotonic() + RETRY_FOR_S, 5
        deadline = time.monotonic() + GIVE_UP_S
        while True:
            try:
                if keeper.has_changed or self._runner.cell or not keeper.latest:
                    await within(deadline - time.monotonic(), keeper.save(why))
                return (
                    f", and is hibernated as the save {keeper.latest.name}" if keeper.latest else ""
                )
            except asyncio.TimeoutError:
                failure = "the save did not end in time"
            except TpunbError as error:
                failure = " ".join(line.strip() for line in str(error).splitlines()[:3])
            _log.warning("The last save failed: %s", failure)
            if State.HOST_LOST in self._gate or time.monotonic() + pause_s > retry_until:
                older = f"; the save {keeper.latest.name} is from earlier" if keeper.latest else ""
                return f", and could not be saved ({failure}){older}"
            state = "is idle" if why == "idle" else "is due to go"
            self._notify(f"{state}, and could not be saved. It tries again. {failure}")
            await asyncio.sleep(pause_s := 2 * pause_s)

    async def _keep_autosaving(self) -> None:
        keeper, told, left_out = self._keeper, None, set[str]()
        while True:
            await asyncio.sleep(_LOOK_S)
            cell, every_s = self._runner.cell, keeper.autosave_s
            if every_s is None and cell and isinstance(cell.request, ResumableRun):
                every_s = RESUMABLE_AUTOSAVE_S
            is_due = every_s and time.monotonic() > keeper.saved_at + every_s
            is_sound = self._gate.state in (State.READY, State.RUNNING)
            if not (keeper.store and is_due and is_sound and (cell or keeper.has_changed)):
                continue
            starts = self._kernels.starts
            try:
                save, told = await keeper.save("autosave"), None
                if save and (new := sorted(save.left_out.keys() - left_out)):
                    reasons = "; ".join(f"{name}: {save.left_out[name]}" for name in new)
                    self._runner.note(f"Autosave leaves out {reasons}.")
                left_out = set(save.left_out) if save else left_out
            except TpunbError as error:
                is_moot = starts != self._kernels.starts or isinstance(error, HostLostError)
                if not is_moot and told != (told := (type(error), cell and cell.number)):
                    self._runner.note(f"Autosave failed, and will try again. {error}")

    async def _keep_listening(self) -> None:
        kernels = self._kernels
        while True:
            await asyncio.sleep(_NOTICE_LOOK_S)
            if (
                self._gate.answer(Action.TRANSFER)[0] is Answer.NO
                or self._noticed == kernels.starts
            ):
                continue
            if self._keeper.store and self._catching != kernels.starts:
                self._catching = kernels.starts
                self._hosts.tell(calls.CatchSigterm())
            draining = await self._hosts.actors.draining()
            if leaving := sorted({*draining, *kernels.terminating}):
                self._noticed = kernels.starts
                how = "a drain notice" if draining else "a SIGTERM"
                with contextlib.suppress(HostLostError):  # the notice has run out
                    await self._on_notice(
                        f"There is {how} for {name_hosts(leaving)}", bool(draining)
                    )

    async def _on_notice(self, notice: str, nodes_go: bool) -> None:
        _log.warning("%s.", notice)
        keeper, handles_it = self._keeper, await self._tell_code_that_asks()
        self._notify(f"is about to lose a host. {notice}.{' It saves now.' * bool(keeper.store)}")
        if not keeper.store:
            return
        try:
            saved = await keeper.save("preemption", is_last=not handles_it)
        except SaveError as error:
            self._runner.note(f"{notice}. {error}")
            return
        if handles_it or not saved:
            return
        if nodes_go:
            self._hosts.actors.give_up_nodes()
        cause = HostLostError(
            f"{notice}, so the slice stopped.", "Run %tpu_restart to go on.", self._kernels.recovery
        )
        self._gate.apply(Event.HOST_DIED, cause)

    async def _tell_code_that_asks(self) -> bool:
        """Returns whether the running cell does. It then saves and stops in its own way."""
        answers = await self._hosts.try_ask(calls.HoldSteps(), wait_s=5)
        steps = [step for step in answers if isinstance(step, int)]
        self._hosts.tell(calls.PreemptAt(max(steps, default=-1) + 1))
        return bool(steps)
