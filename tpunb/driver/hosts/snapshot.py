"""Carries the hosts' variables over a restart. One that any host cannot keep goes from all."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping

from tpunb.driver.cells.runner import CellRunner
from tpunb.driver.hosts.pool import Hosts, OnStage
from tpunb.errors import TpunbError
from tpunb.protocol import QUEUED_STEPS_STAGE
from tpunb.protocol import host_calls as calls
from tpunb.protocol.messages import Restored

_ANSWER_S = 5
_SAVING = "Saving the variables"
_GONE_WITH_HOST = "a host was lost, and its part with it"


class Snapshot:
    def __init__(self, hosts: Hosts, on_stage: OnStage) -> None:
        self._hosts, self._on_stage = hosts, on_stage
        self.kept: set[str] = set()
        self._lost: dict[str, str] = {}
        self.went_with_host = False

    async def take(self, runner: CellRunner, is_host_lost: bool) -> None:
        """If this raises, the kernels are as they were."""
        if is_host_lost:
            self.went_with_host = True
            self._lost = {name: _GONE_WITH_HOST for own in runner.names.values() for name in own}
            return
        self._on_stage(_SAVING, "")
        try:
            await self._hosts.ask(calls.Ping(), wait_s=_ANSWER_S)
            await self._save(runner)
        except TpunbError as error:
            self._hosts.tell(calls.ForgetVariables([]))
            await self.discard()
            raise TpunbError(
                "The variables could not be saved, so nothing was restarted.",
                str(error),
                "Delete or pull what is in the way, or drop them all with %tpu_restart --clear.",
            ) from None

    async def restore(self) -> Restored:
        """If this raises, it can be tried again on new kernels."""
        failures: dict[str, str] = {}
        if self.kept:
            self._on_stage("Restoring the variables", "")
            answers = await self._hosts.ask(calls.LoadVariables())
            self.went_with_host = None in answers
            gone = dict.fromkeys(self.kept, _GONE_WITH_HOST)
            failures = first_reasons(gone if answer is None else answer for answer in answers)
            await self._hosts.ask(calls.ForgetVariables(list(failures)))
        return Restored(kept=sorted(self.kept - failures.keys()), lost={**self._lost, **failures})

    async def discard(self) -> None:
        await self._hosts.try_ask(calls.DiscardSnapshot(), wait_s=_ANSWER_S)

    async def _save(self, runner: CellRunner) -> None:
        survey = await settle(self._hosts, runner, self._on_stage)
        self._on_stage(_SAVING, "")
        surveys = await self._hosts.ask(survey)
        self._lost = first_reasons(surveys)
        self.kept = {name for survey in surveys for name in survey} - self._lost.keys()
        await self._hosts.ask(calls.SaveVariables(list(self._lost)))


async def settle(hosts: Hosts, runner: CellRunner, on_stage: OnStage) -> calls.SurveyVariables:
    """Waits for queued steps however long they take, and finds which variables to distrust."""
    ledgers = runner.ledgers
    await ledgers.refresh()  # a host that ignored Stop may have gone further
    found = await ledgers.investigate(ledgers.mismatches(()))
    in_step_until = {members: divergence.in_step_until for members, divergence in found.items()}
    if runner.queue_may_drain:
        runner.queue_may_drain = False  # stays so if the user gives up
        while any(await hosts.ask(calls.CountQueued(in_step_until))):
            on_stage(QUEUED_STEPS_STAGE, "the devices are still computing some variables")
            await asyncio.sleep(0.25)
        runner.queue_may_drain = True
    suspect = runner.last_code if any(d.mispaired for d in found.values()) else ""
    return calls.SurveyVariables(in_step_until, suspect)


def first_reasons(by_host: Iterable[Mapping[str, str | None]]) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for own in by_host:
        for name, reason in own.items():
            if reason:
                reasons.setdefault(name, reason)
    return reasons
