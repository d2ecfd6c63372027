"""One cell, from sending it to the hosts until they finish, are stopped, or are given up on."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Literal

from tpunb.driver.hosts import HostEvent, Hosts
from tpunb.driver.merge import PATIENCE_S
from tpunb.driver.overflow import OutputLimit
from tpunb.driver.transcript import Transcript, without_addresses
from tpunb.errors import TpunbError
from tpunb.hostsets import name_hosts
from tpunb.protocol.messages import Finished, Note, Piece, Raised, Run
from tpunb.protocol.reports import describe_errors

STOP_GRACE_S = 5
_TICK_S = 0.05
_SLOW_S = 5


class Cell:
    def __init__(
        self,
        number: int,
        request: Run,
        indices: list[int],
        hosts: Hosts,
        transcript: Transcript,
        limit: OutputLimit,
        show: Callable[[list[Piece]], None],
    ) -> None:
        self.number = number
        self.running = set(indices)
        self._request, self._indices, self._hosts = request, indices, hosts
        self._transcript, self._limit, self._show = transcript, limit, show
        self._errors: dict[int, dict[str, str]] = {}
        self._first_finish: float | None = None
        self._stopped_by: Literal["interrupt", "timeout"] | None = None
        self._give_up_at = float("inf")
        self._failure: TpunbError | None = None
        self._over = asyncio.Event()
        self._status = ""

    async def run(self) -> Finished:
        request = self._request
        cell = {
            "number": self.number,
            "label": request.label or f"Cell {self.number}",
            "first_line": request.first_line,
        }
        for index in self._indices:
            self._hosts.execute(index, request.code, cell)
        started = time.monotonic()
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._over.wait(), _TICK_S)
            now = time.monotonic()
            if self._over.is_set() or now >= self._give_up_at:
                return self._finish(now)
            if request.timeout_s is not None and now - started >= request.timeout_s:
                self.stop("timeout")
            self._show(self._limit.apply(self._transcript.drain(now)) + self._status_change(now))

    def receive(self, host: int, event: HostEvent) -> None:
        now = time.monotonic()
        if event[0] != "done":
            self._transcript.add(host, event, now)
            return
        self.running.discard(host)
        self._transcript.finish(host, now)
        self._first_finish = self._first_finish or now
        if error := event[2]:
            self._errors[host] = error
        if not self.running:
            self._over.set()

    def stop(self, why: Literal["interrupt", "timeout"]) -> None:
        if self._stopped_by is None:
            self._stopped_by = why
            self._give_up_at = time.monotonic() + STOP_GRACE_S
        elif why == "timeout":
            return
        self._hosts.tell(self.running, "interrupt", self.number)

    def abort(self, failure: TpunbError) -> None:
        self._failure = self._failure or failure
        self._hosts.tell(self.running, "interrupt", self.number)
        self._over.set()

    def _finish(self, now: float) -> Finished:
        for host in self.running:
            self._transcript.finish(host, now)
        pieces = self._limit.apply(self._transcript.drain(now))
        self._show(pieces + self._transcript.closing_notes() + self._limit.closing_notes())
        if self._failure:
            raise self._failure
        return Finished(
            hosts=self._indices,
            errors=self._grouped_errors(),
            stopped_by=self._stopped_by,
            still_running=sorted(self.running),
            overflow_path=str(self._limit.path) if self._limit.path else None,
        )

    def _grouped_errors(self) -> list[Raised]:
        groups: dict[tuple[str, ...], Raised] = {}
        for host, error in sorted(self._errors.items()):
            key = tuple(map(without_addresses, error.values()))
            groups.setdefault(key, Raised(hosts=[], **error)).hosts.append(host)
        return list(groups.values())

    def _status_change(self, now: float) -> list[Piece]:
        status, self._status = self._status, self._describe_wait(now)
        return [Note(text=self._status, lasting=False)] if self._status != status else []

    def _describe_wait(self, now: float) -> str:
        running = name_hosts(self.running)
        if silent := [
            h for h in self.running if now - self._hosts.by_index[h].last_heard > _SLOW_S
        ]:
            return f"No answer from {name_hosts(silent)}. Ray is checking whether it is down."
        if self._stopped_by:
            slow = now > self._give_up_at - STOP_GRACE_S + PATIENCE_S
            return f"Stopping: waiting for {running}." if slow else ""
        waited_s = now - (self._first_finish or now)
        if self._errors and waited_s > PATIENCE_S:
            return f"{describe_errors(self._grouped_errors())}\nStill waiting for {running}."
        return f"Waiting for {running}; the rest have finished." if waited_s > _SLOW_S else ""
