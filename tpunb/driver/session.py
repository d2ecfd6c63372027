"""One held slice, from its reservation to its end: carries out requests and keeps the lease."""

from __future__ import annotations

import asyncio
import contextlib
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable

from tpunb.driver.errands import Errands
from tpunb.driver.journal import Journal
from tpunb.driver.kernels import Kernels
from tpunb.driver.lease import Lease
from tpunb.driver.reserve import Demand
from tpunb.errors import ClusterError, TpunbError
from tpunb.protocol import messages as m

_REMEMBERED_REQUESTS = 1000
_CHECK_S = 0.25
_RUN_ONCE = (m.Reserve, m.Run, m.Restart, m.Install)  # the rest are safe to repeat


class Session:
    def __init__(self, demand: Demand) -> None:
        self.journal = Journal()
        self._lease = Lease(last_client=time.monotonic())
        self.kernels = Kernels(
            demand,
            self._on_stage,
            self._note_activity,
            lambda comm: self.journal.publish(None, comm),
        )
        self._errands = Errands(self.kernels, self._note_activity)
        self.relay = self._errands.relay
        self._runner = self.kernels.runner
        self._starting: asyncio.Task[None] | None = None
        self._stage: m.Stage | None = None
        self._requests: OrderedDict[str, asyncio.Task[m.Reply]] = OrderedDict()
        self._latest_cell: m.LatestCell | None = None  # until a client has seen its end
        self._latest_cell_end = -1
        self._count_clients: Callable[[], int] = lambda: 0
        self._end_reason: str | None = None
        self._ending = asyncio.Event()

    async def run_until_ended(self, count_clients: Callable[[], int]) -> m.Ended:
        self._count_clients = count_clients
        while self._end_reason is None:
            self._keep_lease()
            self._runner.watch_step()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ending.wait(), _CHECK_S)
        for task in filter(None, [self._starting, *self._requests.values()]):
            task.cancel()
        await self.kernels.close()
        ended = m.Ended(reason=self._end_reason, at=time.time())
        self.journal.publish(None, ended)
        return ended

    def end_soon(self, reason: str) -> None:
        self._end_reason = self._end_reason or reason
        self._ending.set()

    async def handle(self, request: m.Request) -> m.Reply | None:
        body = request.body
        if isinstance(body, m.Release):
            self.end_soon("it was released")  # the Ended event is the answer
        elif isinstance(body, m.Seen):
            self._note_seen(body)
        elif not isinstance(body, (*_RUN_ONCE, m.Join)):
            return await self._carry_out(request)
        elif earlier := self._requests.get(request.id):
            # Sent again after a reconnect, or joined. The journal replays its events in order.
            if earlier.done() and not earlier.cancelled() and not self.journal.holds(request.id):
                return earlier.result()
        elif isinstance(body, m.Join):
            return m.Failure.of(ClusterError("The driver no longer knows that cell."))
        elif self._end_reason is None:
            self._requests[request.id] = asyncio.create_task(self._carry_out_and_publish(request))
            if len(self._requests) > _REMEMBERED_REQUESTS:
                del self._requests[next(key for key, task in self._requests.items() if task.done())]
        return None

    async def _carry_out_and_publish(self, request: m.Request) -> m.Reply:
        reply = await self._carry_out(request)
        if self._latest_cell and self._latest_cell.request == request.id:
            self._latest_cell.is_running, self._latest_cell_end = False, self.journal.next_seq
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
            case m.GetMetrics():
                return self.kernels.recorder.report(body, self._status())
            case _ if self._lease.held_since is None:
                raise ClusterError("The slice is still being reserved.", "Wait until it is ready.")
            case m.Run():
                return await self._run(request_id, body)
            case m.Restart():
                self._stage, self._latest_cell = None, None
                restored = await self.kernels.restart(body.keep)
                return self._status().model_copy(update={"restored": restored})
            case m.Install():
                self._stage = None
                return await self.kernels.install(body)
            case _:
                return await self._errands.carry_out(body)
        return self._status()

    async def _reserve(self, request: m.Reserve) -> None:
        kernels = self.kernels
        changed = {n: value for n, value in request.env.items() if kernels.env.get(n) != value}
        kernels.env.update(changed)
        kernels.settings.forget(changed)
        if request.idle_s is not None:
            self._lease.idle_limit_s = request.idle_s
        if self._starting is None:
            self._lease.asked = True
            kernels.reservation.wait_s, kernels.reservation.awaited = (
                request.wait_s,
                request.awaited,
            )
            self._starting = asyncio.create_task(kernels.start(request.install))
            changed = {}
        await asyncio.shield(self._starting)
        if changed:
            await kernels.hosts.ask_all("set_env", changed)
        if request.install and not kernels.packages.has(request.install):
            await kernels.install(request.install)
        self._note_activity()
        self._lease.held_since = self._lease.held_since or time.monotonic()
        self._keep_lease()  # or a client that detaches at once would count as away

    async def _run(self, request_id: str, request: m.Run) -> m.Finished:
        def publish(event: m.Output | m.Finished) -> None:
            self.journal.publish(request_id, event)

        kernels = self.kernels
        if queued := kernels.turn.locked():
            if not kernels.is_restarting:
                self._runner.check_usable()
            ahead = "a restart" if kernels.is_restarting else "an earlier cell"
            publish(
                m.Output(pieces=[m.Note(text=f"Waiting for {ahead} to finish.", lasting=False)])
            )
        async with kernels.turn:
            if queued:
                publish(m.Output(pieces=[m.Note(text="", lasting=False)]))
            self._runner.check_usable()
            self._note_activity()
            self._latest_cell = m.LatestCell(
                request=request_id,
                run=request.model_copy(update={"code": ""}),
                unseen_from=self.journal.next_seq,
            )
            mark = kernels.recorder.begin_cell(request.label or "Cell", time.time())
            try:
                return await self._runner.run(request, publish)
            finally:
                mark.end = time.time()

    def _interrupt(self, request_id: str) -> m.Done:
        if self._latest_cell and self._latest_cell.request == request_id:
            if self._runner.cell:
                self._runner.cell.stop("interrupt")
        elif (waiting := self._requests.get(request_id)) and waiting.cancel():
            self.journal.publish(request_id, m.Finished(hosts=[], stopped_by="interrupt"))
        return m.Done()

    def _note_seen(self, seen: m.Seen) -> None:
        if (cell := self._latest_cell) and cell.request == seen.request:
            cell.unseen_from = max(cell.unseen_from, seen.seq + 1)
            if not cell.is_running and seen.seq >= self._latest_cell_end:
                self._latest_cell = None

    def _keep_lease(self) -> None:
        now, kernels = time.monotonic(), self.kernels
        if self._count_clients():
            self._lease.note_client(now)
        # Where launches cannot be seen, a running cell counts as activity.
        blind = self._runner.cell and not all(h.sees_launches for h in kernels.hosts.by_index)
        was_asked = time.time() - kernels.hosts.seats.last_request() < 4 * _CHECK_S
        if was_asked or blind or kernels.is_restarting or kernels.is_installing:
            self._note_activity()
        if warning := self._lease.warning(now):
            self.journal.publish(None, m.Notice(text=warning))
        if reason := self._lease.expiry(now):
            self.end_soon(reason)

    def _note_activity(self) -> None:
        self._lease.last_activity, self._lease.has_warned = time.monotonic(), False

    def _on_stage(self, name: str, detail: str) -> None:
        stage = m.Stage(name=name, detail=detail)
        if stage != self._stage:
            self._stage = stage
            self.journal.publish(None, stage)

    def _status(self) -> m.Status:
        now, lease, cell = time.monotonic(), self._lease, self._latest_cell
        return m.Status(
            state="reserving" if lease.held_since is None else self.kernels.state,
            held_s=now - (lease.held_since or now),
            idle_limit_s=lease.idle_limit_s,
            idle_left_s=lease.idle_left_s(now),
            hosts=[host.info for host in self.kernels.hosts.by_index],
            starts=self.kernels.starts,
            is_expiring=lease.has_warned,
            raised_on=self._runner.raised_on,
            latest_cell=cell and cell.model_copy(update={"next_seq": self.journal.next_seq}),
        )
