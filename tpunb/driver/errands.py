"""Requests that go to the kernels' side threads, and so need no turn among the cells."""

from __future__ import annotations

from collections.abc import Callable

from tpunb.driver.hosts import raise_failures
from tpunb.driver.kernels import Kernels
from tpunb.driver.relay import Relay
from tpunb.errors import ClusterError, TpunbError
from tpunb.protocol import messages as m

_TYPING_S = 1.5  # nobody waits longer for Tab


class Errands:
    def __init__(self, kernels: Kernels, on_activity: Callable[[], None]) -> None:
        self._kernels, self._hosts, self._runner = kernels, kernels.hosts, kernels.runner
        self._on_activity = on_activity
        self.relay = Relay(kernels.hosts, on_activity)

    async def carry_out(self, body: m.RequestBody) -> m.Reply:
        match body:
            case m.GetStacks():
                return m.Stacks(by_host=await self._hosts.stacks(range(len(self._hosts.by_index))))
            case m.GetNames():
                return m.Answer(value=sorted(set().union(*self._runner.names.values())))
            case m.ReadOverflow():
                return m.Chunk(data=self._runner.overflow.read(body.path, body.offset))
            case m.DropParcel():
                self.relay.drop(body.parcel)
                return m.Done()
            case _ if self._kernels.is_restarting:
                raise ClusterError("The slice is restarting.", "Try again when it is ready.")
            case m.Complete():
                return await self._ask(0, _TYPING_S, "complete", body.code, body.cursor)
            case m.Inspect():
                return await self._ask(0, _TYPING_S, "inspect", body.code, body.cursor, body.detail)
        self._on_activity()
        return await self._carry_out_work(body)

    async def _carry_out_work(self, body: m.RequestBody) -> m.Reply:
        # One host that still lives can be looked at after another was lost.
        if not isinstance(body, m.Debug) and not (
            isinstance(body, m.BeginPull) and not body.hosts[1:]
        ):
            self._runner.check_alive()
        match body:
            case m.Debug():
                self._runner.doubt_step()
                return await self._ask(body.host, None, "debug", body.command)
            case m.CommInput():
                if key := self._kernels.comm_keys.get(body.comm_id):
                    everyone = range(len(self._hosts.by_index))
                    self._hosts.tell(everyone, "comm_input", key, body.data, body.buffers)
            case m.PlanShards():
                return await self.relay.plan_shards(body)
            case m.BeginPush():
                await self.relay.begin_push(body)
            case m.CommitPush():
                await self.relay.commit(body.parcel)
            case m.BeginPull():
                found = self._runner.ledgers.divergences
                return await self.relay.begin_pull(
                    body, {k: d.in_step_until for k, d in found.items()}
                )
            case _:
                raise TpunbError(f"The driver does not take {body.type}.")
        return m.Done()

    async def _ask(
        self, host: int, wait_s: float | None, verb: str, *arguments: object
    ) -> m.Answer:
        answers = await self._hosts.ask_all(verb, *arguments, only=[host], wait_s=wait_s)
        return m.Answer(value=raise_failures(answers, [host])[0])
