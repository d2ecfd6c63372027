"""One held slice, from its reservation to its end: carries out requests and keeps the lease."""

from __future__ import annotations

import asyncio
import contextlib
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from tpunb.driver.hosts import HostEvent, Hosts
from tpunb.driver.journal import Journal
from tpunb.driver.lease import Lease
from tpunb.driver.recorder import Recorder
from tpunb.driver.reserve import Demand, Reservation
from tpunb.driver.runner import CellRunner
from tpunb.driver.sampling import keep_sampling
from tpunb.errors import CellError, ClusterError, HostLostError, TpunbError
from tpunb.hostsets import name_hosts
from tpunb.protocol import messages as m

_REMEMBERED_REQUESTS = 1000
_LEASE_CHECK_S = 0.25
_QUERIES = (m.GetStatus, m.GetMetrics, m.Interrupt, m.Push, m.Pull, m.ReadOverflow)


class Session:
    def __init__(self, demand: Demand) -> None:
        self.journal = Journal()
        self._reservation = Reservation(demand)
        self._hosts = Hosts(self._reservation, self._on_events)
        self._runner = CellRunner(self._hosts)
        self._lease = Lease(last_client=time.monotonic())
        self._env: dict[str, str] = {}
        self._wait_s = 0.0
        self._starting: asyncio.Task[None] | None = None
        self._starts = 0
        self._recorder = Recorder([])
        self._sampling: asyncio.Task[None] | None = None
        self._restarting = False
        self._stage: m.Stage | None = None
        self._turn = asyncio.Lock()  # cells and restarts take turns
        self._requests: OrderedDict[str, asyncio.Task[m.Reply]] = OrderedDict()
        self._running_request: str | None = None
        self._end_reason: str | None = None
        self._ending = asyncio.Event()

    async def run_until_ended(self, count_clients: Callable[[], int]) -> str:
        while self._end_reason is None:
            now = time.monotonic()
            if count_clients():
                self._lease.last_client = now
            if self._is_busy_unseen():
                self._lease.last_activity = now
            if reason := self._lease.expiry(now):
                self.end_soon(reason)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ending.wait(), _LEASE_CHECK_S)
        for task in filter(None, [self._starting, self._sampling, *self._requests.values()]):
            task.cancel()
        await self._hosts.stop()  # before the groups go, so the next holder finds the chips free
        self._reservation.release()
        self._runner.overflow.remove()
        self.journal.publish(None, m.Ended(reason=self._end_reason))
        return self._end_reason

    def end_soon(self, reason: str) -> None:
        self._end_reason = self._end_reason or reason
        self._ending.set()

    async def handle(self, request: m.Request) -> m.Reply | None:
        if isinstance(request.body, _QUERIES):
            return await self._carry_out(request)
        if isinstance(request.body, m.Release):
            self.end_soon("it was released")  # the Ended event is the answer
        elif earlier := self._requests.get(request.id):
            # Sent again after a reconnect. It never runs twice.
            return earlier.result() if earlier.done() and not earlier.cancelled() else None
        elif self._end_reason is None:
            self._requests[request.id] = asyncio.create_task(self._carry_out_and_publish(request))
            if len(self._requests) > _REMEMBERED_REQUESTS:
                del self._requests[next(key for key, task in self._requests.items() if task.done())]
        return None

    async def _carry_out_and_publish(self, request: m.Request) -> m.Reply:
        reply = await self._carry_out(request)
        self.journal.publish(request.id, reply)
        if isinstance(request.body, m.Reserve) and self._lease.held_since is None:
            self.end_soon("its reservation failed")
        return reply

    async def _carry_out(self, request: m.Request) -> m.Reply:
        try:
            return await self._dispatch(request.id, request.body)
        except TpunbError as error:
            return m.Failure.of(error)
        except Exception as error:
            traceback.print_exc()
            cause = f"The slice's driver failed: {type(error).__name__}: {error}"
            return m.Failure.of(ClusterError(cause, "Its Ray job's log has the traceback."))

    async def _dispatch(self, request_id: str, body: m.RequestBody) -> m.Reply:
        match body:
            case m.Reserve():
                await self._reserve(body)
            case m.Interrupt():
                return self._interrupt(body.request)
            case m.GetStatus():
                pass
            case _ if self._lease.held_since is None:
                raise ClusterError("The slice is still being reserved.", "Wait until it is ready.")
            case m.GetMetrics():
                return self._recorder.report(body, self._status())
            case m.Run():
                return await self._run(request_id, body)
            case m.Restart():
                await self._restart()
            case m.Push():
                await self._ask_hosts("push", body.values)
                return m.Done()
            case m.Pull():
                variants = _group_hosts(await self._ask_hosts("pull", body.name))
                return m.Pulled(variants=[(hosts, data) for data, hosts in variants.items()])
            case m.ReadOverflow():
                return m.Chunk(data=self._runner.overflow.read(body.path, body.offset))
        return self._status()

    async def _reserve(self, request: m.Reserve) -> None:
        changed = {
            name: value for name, value in request.env.items() if self._env.get(name) != value
        }
        self._env.update(changed)
        if request.idle_s is not None:
            self._lease.idle_limit_s = request.idle_s
        if self._starting is None:
            self._lease.asked, self._wait_s = True, request.wait_s
            self._starting = asyncio.create_task(self._start())
            changed = {}
        await asyncio.shield(self._starting)
        if changed:
            await self._hosts.ask_all("set_env", changed)
        now = self._lease.last_activity = time.monotonic()
        self._lease.held_since = self._lease.held_since or now

    async def _start(self) -> None:
        if not await self._reservation.is_intact():
            self._hosts.dismiss()
            self._reservation.release()
            await self._reservation.acquire(self._wait_s, self._on_stage)
        await self._hosts.start(self._env, self._on_stage)
        self._runner.reset()
        self._starts += 1
        if self._sampling is None:
            self._recorder = Recorder([host.info for host in self._hosts.by_index])
            self._sampling = asyncio.create_task(keep_sampling(self._hosts, self._recorder))
        self._recorder.forget_launches()

    async def _restart(self) -> None:
        if self._runner.cell:
            self._runner.cell.abort(CellError("The slice was restarted while this cell ran."))
        async with self._turn:
            self._restarting, self._stage = True, None
            try:
                self._on_stage("Stopping the kernels", "")
                await self._hosts.stop()
                await self._start()
            except TpunbError as error:
                await self._hosts.stop()
                remedy = "Try %tpu_restart --clear again, or give the slice back with %tpu_release."
                self._runner.loss = HostLostError("The restart failed.", str(error), remedy)
                raise self._runner.loss from None
            finally:
                self._restarting = False

    async def _run(self, request_id: str, request: m.Run) -> m.Finished:
        def show(pieces: list[m.Piece]) -> None:
            if pieces:
                self.journal.publish(request_id, m.Output(pieces=pieces))

        if queued := self._turn.locked():
            ahead = "a restart" if self._restarting else "an earlier cell"
            show([m.Note(text=f"Waiting for {ahead} to finish.", lasting=False)])
        async with self._turn:
            if queued:
                show([m.Note(text="", lasting=False)])
            self._running_request, self._lease.last_activity = request_id, time.monotonic()
            mark = self._recorder.begin_cell(request.label or "Cell", time.time())
            try:
                return await self._runner.run(request, show)
            finally:
                self._running_request, mark.end = None, time.time()

    def _interrupt(self, request_id: str) -> m.Done:
        if request_id == self._running_request and self._runner.cell:
            self._runner.cell.stop("interrupt")
        elif (queued := self._requests.get(request_id)) and queued.cancel():
            self.journal.publish(request_id, m.Finished(hosts=[], stopped_by="interrupt"))
        return m.Done()

    async def _ask_hosts(self, verb: str, *arguments: Any) -> list[Any]:
        if self._restarting:
            raise ClusterError("The slice is restarting.", "Try again when it is ready.")
        self._runner.check_alive()
        self._lease.last_activity = time.monotonic()
        answers = await self._hosts.ask_all(verb, *arguments)
        failures = _group_hosts([str(a) if isinstance(a, TpunbError) else "" for a in answers])
        for message, hosts in failures.items():
            if message:
                raise TpunbError(f"On {name_hosts(hosts)}: {message}")
        return answers

    def _on_events(self, host: int, events: list[HostEvent]) -> None:
        for event in events:
            self._lease.last_activity = time.monotonic()
            if event[0] == "launched":
                self._recorder.note_launches(host, dict(event[1]))
            else:
                self._runner.receive(host, event)

    def _on_stage(self, name: str, detail: str) -> None:
        stage = m.Stage(name=name, detail=detail)
        if stage != self._stage:
            self._stage = stage
            self.journal.publish(None, stage)

    def _is_busy_unseen(self) -> bool:
        """Where launches cannot be seen, a running cell counts as activity."""
        blind = self._runner.cell and not all(host.sees_launches for host in self._hosts.by_index)
        return bool(blind or self._restarting)

    def _status(self) -> m.Status:
        now, lease = time.monotonic(), self._lease
        return m.Status(
            state=self._state(),
            held_s=now - (lease.held_since or now),
            idle_limit_s=lease.idle_limit_s,
            idle_left_s=lease.idle_left_s(now),
            hosts=[host.info for host in self._hosts.by_index],
            starts=self._starts,
        )

    def _state(self) -> m.State:
        if self._lease.held_since is None:
            return "reserving"
        if self._restarting:
            return "restarting"
        if self._runner.loss:
            return "host lost"
        return "running" if self._runner.cell or self._runner.stuck else "ready"


def _group_hosts(answers: list[Any]) -> dict[Any, list[int]]:
    hosts: dict[Any, list[int]] = {}
    for host, answer in enumerate(answers):
        hosts.setdefault(answer, []).append(host)
    return hosts
