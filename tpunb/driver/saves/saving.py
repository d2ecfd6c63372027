"""Makes one save: the hosts copy their variables, write them side by side, and host 0 commits."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence

from tpunb._util import logs
from tpunb.driver.hosts.kernels import Kernels
from tpunb.driver.hosts.pool import OnStage
from tpunb.driver.hosts.snapshot import first_reasons, settle
from tpunb.driver.lockstep.pausing import Pausing
from tpunb.driver.state import Action, Event
from tpunb.errors import SaveError, TpunbError
from tpunb.protocol import save_calls as calls
from tpunb.protocol.host_calls import SurveyVariables
from tpunb.protocol.messages import CopyOffer, ResumableRun
from tpunb.protocol.saves import Save

_log = logging.getLogger(__name__)
_RETRY_S = 1


class Saving:
    def __init__(
        self,
        kernels: Kernels,
        folder: str,
        on_stage: OnStage,
        count_changes: Callable[[], int],
        only: list[str] | None = None,
    ) -> None:
        self._kernels, self._hosts, self._runner = kernels, kernels.hosts, kernels.runner
        self._folder, self._on_stage, self._only = folder, on_stage, only
        self._count_changes, self._step = count_changes, ""
        self._keeping_still = contextlib.ExitStack()
        self._still_paused: Pausing | None = None

    async def capture(self, is_last: bool, reruns_cells: bool, is_idle: bool) -> None:
        """Between cells, or between two steps of one. With `is_last`, they wait until `close`.

        A cell on an idle slice has hung and takes no more steps, so the copy is made beside it.
        """
        gate = self._kernels.gate
        while True:
            await gate.admit(Action.SAVE, lambda _: self._on_stage("Waiting for its turn", ""))
            if is_idle or not (cell := self._runner.cell):
                break
            self._on_stage("Waiting for the end of a step", "")
            # A cell that is run again would repeat the part of an outer step that was saved.
            only_outermost = reruns_cells or isinstance(cell.request, ResumableRun)
            if await self._capture_in_loop(Pausing(self._hosts, cell, only_outermost), is_last):
                return
            deadline = time.monotonic() + _RETRY_S
            while self._runner.cell is cell and time.monotonic() < deadline:
                await asyncio.sleep(_RETRY_S / 20)
        self._keeping_still.enter_context(gate.between(Event.STORE_BEGAN, Event.STORE_ENDED))
        self._note_moment()
        await gate.attempt(Action.TRANSFER, self._capture_at_rest())
        if not is_last:
            self._keeping_still.close()

    async def write(self, draft: Save, name: str | None) -> Save | None:
        """None if there is nothing to save, and no name was asked for."""
        hosts, folder = self._hosts, self._folder
        save = _with_variables(draft, await hosts.ask(calls.DescribeCapture()), self._step)
        if not save.variables and not name:
            return None
        self._on_stage("Writing to the store", "")
        save.at = self._at
        [save.id] = await hosts.ask(calls.BeginSave(folder, name, save.at), [0])
        common = [name for name in save.variables if name not in save.by_host]
        try:
            written = await hosts.ask(lambda n: calls.WriteCapture(folder, save.id, common, n == 0))
            _note_written(save, written)
        except TpunbError:
            await hosts.try_ask(calls.DeleteSaves(folder, [save.id]), [0], wait_s=60)
            raise
        await hosts.ask(calls.CommitSave(folder, save), [0])
        _log.info("Saved %s: %d bytes.", save.id, save.size)
        return save

    async def offer(self, draft: Save) -> CopyOffer:
        """In place of `write`, for another slice."""
        hosts, key = self._hosts, secrets.token_hex(16)
        save = _with_variables(draft, await hosts.ask(calls.DescribeCapture()), self._step)
        for name in set(self._only or ()) - set(save.variables):
            raise SaveError(
                f"{name} cannot be copied: {save.left_out.get(name, 'it is not defined there')}."
            )
        save.at, common = self._at, [name for name in save.variables if name not in save.by_host]
        addresses = [host.info.address for host in hosts.by_index]
        try:
            offered = await hosts.ask(lambda n: calls.OfferCapture(addresses[n], common, key))
            _note_written(save, [written for written, _ in offered])
        except BaseException:
            hosts.tell(calls.EndOffer(key))
            raise
        ports = [port for _, port in offered]
        return CopyOffer(save=save, key=key, sources=list(zip(addresses, ports, strict=True)))

    def close(self, is_saved: bool) -> None:
        self._keeping_still.close()
        if self._still_paused:
            self._still_paused.go_on(then_stop=is_saved)
        self._hosts.tell(calls.DropCapture())

    async def _capture_at_rest(self) -> None:
        await self._copy(await settle(self._hosts, self._runner, self._on_stage))

    async def _capture_in_loop(self, pausing: Pausing, then_stop: bool) -> bool:
        try:
            if (step := await pausing.pause()) is None:
                return False
            self._note_moment()
            try:
                await self._copy(SurveyVariables({}, "", math.inf))
            except TpunbError:
                if pausing.is_undisturbed:
                    raise
            if not pausing.is_undisturbed:  # a Stop has let the loop go on
                return False
            _log.info("The loop waited %.3f s for a save.", time.time() - self._at)
            self._step, self._still_paused = step, pausing if then_stop else None
            return True
        finally:
            if not self._still_paused:
                pausing.go_on()

    async def _copy(self, survey: SurveyVariables) -> None:
        self._on_stage("Copying the variables", "")
        await self._hosts.ask(calls.CaptureVariables(survey, self._kernels.users_env, self._only))

    def _note_moment(self) -> None:
        self._at, self.cells_ended = time.time(), self._runner.cells_ended
        self.changes = self._count_changes()


def _note_written(save: Save, written: Sequence[calls.Written]) -> None:
    if len({own.shared for own in written}) > 1:
        raise SaveError("The hosts disagree on which variables hold one and the same array.")
    save.size = sum(own.size for own in written)
    save.checksums = {key: digest for own in written for key, digest in own.checksums.items()}


def _with_variables(draft: Save, captured: Sequence[calls.Captured], step: str) -> Save:
    left_out = first_reasons(own.left_out for own in captured)
    names = sorted({name for own in captured for name in own.digests} - left_out.keys())
    meshes = {tuple(axes.items()): axes for own in captured for axes in own.meshes}
    facts = {
        "variables": [name for name in names if name != calls.RANDOM_STATE],
        "by_host": [n for n in names if len({own.digests.get(n) for own in captured}) > 1],
        "left_out": {name: logs.without_secrets(why) for name, why in left_out.items()},
        "meshes": list(meshes.values()),
        "step": step or captured[0].step,
    }
    return draft.model_copy(update=facts)
