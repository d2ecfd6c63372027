"""Lets work through to the hosts as the slice's state allows: now, in its turn, or not at all."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tpunb.driver.state import Action, Answer, Event, State, StateMachine
from tpunb.errors import HostLostError, TpunbError

T = TypeVar("T")
_QUIET_S = 2  # a copy of the variables is mostly over before it is worth a word
_log = logging.getLogger(__name__)
_USUAL = (State.READY, State.RUNNING, State.CALLBACK)


@dataclass(eq=False)
class _Ticket:
    action: Action


class Gate(StateMachine):
    def __init__(self) -> None:
        super().__init__()
        self._queue: list[_Ticket] = []
        self._change: asyncio.Future[None] | None = None

    def apply(self, event: Event, cause: TpunbError | None = None) -> None:
        before = self.state
        super().apply(event, cause)
        if self.state != before and {before, self.state} != {State.READY, State.RUNNING}:
            level = logging.DEBUG if before in _USUAL and self.state in _USUAL else logging.INFO
            _log.log(level, "%s: %s -> %s", event.name, before.name, self.state.name)
        self._wake()

    @contextlib.contextmanager
    def between(self, began: Event, ended: Event) -> Iterator[None]:
        self.apply(began)
        try:
            yield
        finally:
            self.apply(ended)

    def check(self, action: Action) -> Answer:
        """Raises if it is refused."""
        answer, state = self.answer(action)
        if answer is not Answer.NO:
            return answer
        cause = self.cause(state)
        if action is Action.CELL and not isinstance(cause, HostLostError):
            raise type(cause)("This cell did not run.", str(cause))
        raise cause

    async def admit(self, action: Action, on_wait: Callable[[State], None] | None = None) -> None:
        """First come, first served, but a restart goes first. Begin before the next await."""
        ticket, told = _Ticket(action), None
        quiet_until = time.monotonic() + _QUIET_S
        self._queue.append(ticket)
        self._queue.sort(key=lambda waiting: waiting.action is not Action.RESTART)
        try:
            while self.check(action) is Answer.WAIT or self._is_behind(ticket):
                answer, state = self.answer(action)
                if state is State.STORING and (quiet_s := quiet_until - time.monotonic()) > 0:
                    await asyncio.wait([self._next_change()], timeout=quiet_s + 0.01)
                    continue
                if on_wait and answer is Answer.WAIT and state != told:
                    on_wait(told := state)
                await self.changed()
        finally:
            self._queue.remove(ticket)
            self._wake()

    async def attempt(self, action: Action, work: Awaitable[T]) -> T:
        """Gives `work` up as soon as the state refuses it."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                self.check(action)
                either: list[asyncio.Future[Any]] = [task, self._next_change()]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return task.result()
        finally:
            task.cancel()

    async def changed(self) -> None:
        await asyncio.shield(self._next_change())

    def _is_behind(self, ticket: _Ticket) -> bool:
        ahead = self._queue[: self._queue.index(ticket)]
        return any(self.answer(other.action)[0] is Answer.YES for other in ahead)

    def _next_change(self) -> asyncio.Future[None]:
        self._change = self._change or asyncio.get_running_loop().create_future()
        return self._change

    def _wake(self) -> None:
        if change := self._change:
            self._change = None
            change.set_result(None)
