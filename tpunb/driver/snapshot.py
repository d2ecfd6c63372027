"""Carries the hosts' variables over a restart. One that any host cannot keep goes from all."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping

from tpunb.driver.hosts import Hosts, raise_failures
from tpunb.driver.reserve import OnStage
from tpunb.driver.runner import CellRunner
from tpunb.errors import TpunbError
from tpunb.protocol import QUEUED_STEPS_STAGE
from tpunb.protocol.messages import Restored

_ANSWER_S = 5
_SAVING = "Saving the variables"
_GONE_WITH_HOST = "a host was lost, and its part with it"


class Snapshot:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._kept: set[str] = set()
        self._lost: dict[str, str] = {}

    async def take(self, runner: CellRunner, on_stage: OnStage) -> None:
        """If this raises, the kernels are as they were."""
        if runner.loss:
            self._lost = {name: _GONE_WITH_HOST for own in runner.names.values() for name in own}
            return
        on_stage(_SAVING, "")
        try:
            raise_failures(await self._hosts.ask_all("ledger_summary", wait_s=_ANSWER_S))
            await self._save(runner, on_stage)
        except TpunbError as error:
            await self._hosts.ask_all("discard_snapshot", wait_s=_ANSWER_S)
            raise TpunbError(
                "The variables could not be saved, so nothing was restarted.",
                str(error),
                "Delete or pull what is in the way, or drop them all with %tpu_restart --clear.",
            ) from None

    async def restore(self, on_stage: OnStage) -> Restored:
        if self._kept:
            on_stage("Restoring the variables", "")
            answers = await self._hosts.ask_all("load")
            failures = _first_reasons(
                dict.fromkeys(self._kept, str(answer)) if isinstance(answer, TpunbError) else answer
                for answer in answers
            )
            await self._hosts.ask_all("discard_snapshot", list(failures))
            self._lost.update(failures)
        return Restored(kept=sorted(self._kept - self._lost.keys()), lost=self._lost)

    async def _save(self, runner: CellRunner, on_stage: OnStage) -> None:
        ledgers = runner.ledgers
        await ledgers.refresh()  # a host that ignored Stop may have gone further
        found = await ledgers.investigate(ledgers.mismatches(()))
        in_step_until = {members: divergence.in_step_until for members, divergence in found.items()}
        suspect = runner.last_code if any(d.mispaired for d in found.values()) else ""
        if runner.queue_may_drain:
            await self._wait_for_queued_steps(runner, in_step_until, on_stage)
        surveys = raise_failures(await self._hosts.ask_all("survey", in_step_until, suspect))
        self._lost = _first_reasons(surveys)
        self._kept = {name for survey in surveys for name in survey} - self._lost.keys()
        raise_failures(await self._hosts.ask_all("save", list(self._lost)))

    async def _wait_for_queued_steps(
        self, runner: CellRunner, in_step_until: dict[str, int], on_stage: OnStage
    ) -> None:
        """For as long as they take, since the training state is the last one's result."""
        runner.queue_may_drain = False  # stays so if the user gives up
        while any(raise_failures(await self._hosts.ask_all("count_queued", in_step_until))):
            on_stage(QUEUED_STEPS_STAGE, "the devices are still computing some variables")
            await asyncio.sleep(0.25)
        runner.queue_may_drain = True
        on_stage(_SAVING, "")


def _first_reasons(by_host: Iterable[Mapping[str, str | None]]) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for own in by_host:
        for name, reason in own.items():
            if reason:
                reasons.setdefault(name, reason)
    return reasons
