"""The hosts as the driver talks to them: calls to their kernels, and their event streams."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tpunb.driver.reserve import OnStage
from tpunb.errors import HostLostError, TpunbError
from tpunb.host.link import Link
from tpunb.hostsets import group_hosts, name_hosts
from tpunb.protocol.messages import HostInfo

HostEvent = list[Any]
EnvOf = Callable[[int], Mapping[str, str | None]]  # by host; None unsets
OnEvents = Callable[[int, list[HostEvent]], None]

_POLL_S = 1.0
_FLOOD_CHARS = 1 << 16
_STOP_S = 35
_LOST = "went down with its Ray worker or node (preempted, evicted or out of memory)"


@dataclass
class Host:
    info: HostInfo
    link: Link
    sees_launches: bool
    warnings: Sequence[str] = ()
    last_heard: float = field(default_factory=time.monotonic)


class Seats(Protocol):
    """Where the actors run."""

    links: list[Link]  # in the hosts' order, once they have had kernels

    async def fill(self, on_stage: OnStage) -> None: ...

    async def start_kernels(self, env_of: EnvOf, on_stage: OnStage) -> list[Host]: ...

    def dismiss(self) -> None: ...

    def last_request(self) -> float:
        """When Serve last had one, by the wall clock."""


class Hosts:
    def __init__(self, seats: Seats, on_events: OnEvents) -> None:
        self.seats = seats
        self._on_events = on_events
        self._reads: set[asyncio.Future[list[HostEvent]]] = set()
        self._pumps: list[asyncio.Task[None]] = []
        self.by_index: list[Host] = []

    async def start(self, env_of: EnvOf, on_stage: OnStage) -> None:
        self.by_index = await self.seats.start_kernels(env_of, on_stage)
        self._pumps = [asyncio.create_task(self._pump(host)) for host in self.by_index]

    async def stop(self) -> None:
        """Ends every kernel and what its cells started. Forgets the actors if one is gone."""
        for pump in self._pumps:
            pump.cancel()
        for read in self._reads:
            read.cancel()
        stops = [_answer(link.ask("stop_kernel"), _STOP_S) for link in self.seats.links]
        if any(await asyncio.gather(*stops)):
            self.seats.dismiss()

    def execute(self, index: int, code: str, cell: dict[str, Any]) -> None:
        self._read(self.by_index[index], "execute", code, cell)

    def tell(self, indices: Iterable[int], verb: str, *arguments: Any) -> None:
        for index in indices:
            self.by_index[index].link.tell("ask", verb, *arguments)

    async def ask_all(
        self,
        verb: str,
        *arguments: Any,
        only: Iterable[int] | None = None,
        wait_s: float | None = None,
    ) -> list[Any]:
        """Each host's answer, or the TpunbError that it gave."""
        hosts = self.by_index if only is None else [self.by_index[index] for index in only]
        calls = [_answer(host.link.ask("ask", verb, *arguments), wait_s) for host in hosts]
        return list(await asyncio.gather(*calls))

    async def ask_each(self, verb: str, arguments_for: Callable[[int], Sequence[Any]]) -> list[Any]:
        calls = [h.link.ask("ask", verb, *arguments_for(h.info.index)) for h in self.by_index]
        return list(await asyncio.gather(*map(_answer, calls)))

    async def call_actors(self, method: str, *arguments: Any, most: int | None = None) -> list[Any]:
        """Works before there are kernels."""
        calls = [link.ask(method, *arguments) for link in self.seats.links[:most]]
        return list(await asyncio.gather(*map(_answer, calls)))

    async def stacks(self, indices: Iterable[int]) -> dict[int, str]:
        calls = {index: _answer(self.by_index[index].link.ask("stack"), 5) for index in indices}
        return dict(zip(calls, map(str, await asyncio.gather(*calls.values())), strict=True))

    def _read(self, host: Host, verb: str, *arguments: Any) -> Awaitable[list[HostEvent]]:
        """Passes on the events that a call returns. Callbacks run in the answers' order."""

        def pass_on(call: asyncio.Future[list[HostEvent]]) -> None:
            self._reads.remove(call)
            if not call.cancelled() and not call.exception():
                host.last_heard = time.monotonic()
                self._on_events(host.info.index, call.result())

        call = host.link.ask(verb, *arguments, _POLL_S)
        self._reads.add(call)
        call.add_done_callback(pass_on)
        return call

    async def _pump(self, host: Host) -> None:
        with contextlib.suppress(HostLostError):
            while True:
                events = await self._read(host, "events")
                if sum(len(event[2]) for event in events if event[0] == "text") > _FLOOD_CHARS:
                    await asyncio.sleep(0.01)  # leave the loop time for Stop and the other hosts
        self._on_events(host.info.index, [["died", _LOST, ""]])


async def _answer(call: Awaitable[Any], wait_s: float | None = None) -> Any:
    try:
        return await asyncio.wait_for(call, wait_s)
    except TpunbError as error:
        return error
    except asyncio.TimeoutError:
        return TpunbError(f"It did not answer in {wait_s:g} s.")


def raise_failures(answers: list[Any], hosts: Sequence[int] | None = None) -> list[Any]:
    numbered = zip(hosts or range(len(answers)), answers, strict=True)
    failures = {host: str(answer) for host, answer in numbered if isinstance(answer, TpunbError)}
    for message, failed in group_hosts(failures).items():
        raise TpunbError(f"On {name_hosts(failed)}: {message}")
    return answers
