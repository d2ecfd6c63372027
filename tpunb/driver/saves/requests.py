"""Carries out a client's requests about saves."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tpunb.driver.hosts.kernels import Kernels
from tpunb.driver.hosts.restart import Restarter
from tpunb.driver.lease import Lease
from tpunb.driver.saves.keeper import GIVE_UP_S, Keeper
from tpunb.driver.saves.resuming import find_restart_trap, run_resuming
from tpunb.driver.saves.unattended import Unattended
from tpunb.driver.state import Action, State
from tpunb.protocol import messages as m
from tpunb.protocol.save_calls import EndOffer
from tpunb.protocol.saves import Save

T = TypeVar("T")
SaveRequest = (
    m.Keep
    | m.MakeSave
    | m.Load
    | m.ListSaves
    | m.EndSession
    | m.GetEnv
    | m.OfferCopy
    | m.TakeCopy
    | m.EndCopy
)


class SaveRequests:
    def __init__(
        self,
        kernels: Kernels,
        restarter: Restarter,
        lease: Lease,
        holder: tuple[str, str],
        notify: Callable[[str], None],
    ) -> None:
        self._kernels, self._restarter = kernels, restarter
        self.keeper = Keeper(kernels, restarter, lease, holder)
        self._under_way: list[float] = []  # when each began
        self.unattended = Unattended(kernels, self.keeper, notify)

    @property
    def is_busy(self) -> bool:
        """With a save or a load that was asked for. A wait for a hung cell does not count."""
        is_recent = any(time.monotonic() < began + GIVE_UP_S for began in self._under_way)
        return is_recent and State.RUNNING not in self._kernels.gate

    async def carry_out(self, body: SaveRequest, status: Callable[[], m.Status]) -> m.Reply:
        keeper = self.keeper
        match body:
            case m.Keep():
                self.unattended.start()
                keeping = await keeper.choose(body)
                return status().model_copy(update={"keeping": keeping})
            case m.Load():
                restored = await self._counted(keeper.load(body))
                return status().model_copy(update={"restored": restored})
            case m.MakeSave():
                return await self._counted(self._save(body))
            case m.ListSaves():
                return m.Saves(saves=await keeper.list_saves(body.delete))
            case m.OfferCopy():
                return await self._counted(keeper.offer_copy(body.names))
            case m.TakeCopy():
                restored = await self._counted(keeper.take_copy(body))
                return status().model_copy(update={"restored": restored})
            case m.EndCopy():
                self._kernels.hosts.tell(EndOffer(body.key))
                return m.Done()
            case m.GetEnv():
                return m.Answer(value=self._kernels.users_env)
        await self.unattended.stop()
        await keeper.end_session()
        return status()

    async def run_resumable(
        self, request: m.Run, run: Callable[[], Awaitable[m.Finished]], say: Callable[[str], None]
    ) -> m.Finished:
        keeper, gate = self.keeper, self._kernels.gate
        keeper.need_store("--resume")
        if trap := find_restart_trap(request.code):
            say(trap)
        self.unattended.start()
        while True:  # so that the newest save is never from before the cell's own start
            await gate.admit(Action.CELL)
            if not keeper.has_changed:
                break
            await self._counted(keeper.save("autosave"))
            if State.RUNNING not in gate:
                break
        return await run_resuming(run, keeper, self._restarter, say)

    async def hibernate(self) -> Save | None:
        return next(
            iter((await self._counted(self._save(m.MakeSave(why="hibernate")))).saves), None
        )

    async def _counted(self, work: Awaitable[T]) -> T:
        self._under_way.append(began := time.monotonic())
        try:
            return await work
        finally:
            self._under_way.remove(began)

    async def _save(self, request: m.MakeSave) -> m.Saves:
        keeper = self.keeper
        keeper.need_store("A save")
        is_last, cell = request.why == "hibernate", self._kernels.runner.cell
        if is_last and cell and cell.is_stalled:
            await self._restarter.end_running_cell("The slice hibernates.", gently=True)
        if (latest := keeper.latest) and latest.is_automatic:
            is_lost = State.HOST_LOST in self._kernels.gate
            if (is_last and is_lost) or (request.why == "resize" and not keeper.has_changed):
                return m.Saves(saves=[latest])
        save = await keeper.save(request.why, request.name, self._kernels.on_stage, is_last)
        return m.Saves(saves=[save] if save else [])
