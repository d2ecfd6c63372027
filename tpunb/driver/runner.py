"""Runs cells one at a time on a set of kernels, and knows when those can run no more."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable

from tpunb.driver.cell import Cell
from tpunb.driver.hosts import HostEvent, Hosts
from tpunb.driver.overflow import OutputLimit, OverflowFolder
from tpunb.driver.transcript import DisplayIds, Transcript
from tpunb.errors import CellError, HostLostError
from tpunb.hostsets import name_hosts, parse_hosts
from tpunb.protocol.messages import Finished, Note, Piece, Run

_STRAY_EVENTS = 200
_RESTART = "Run %tpu_restart --clear for fresh kernels on the same slice."


class CellRunner:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._numbers = itertools.count(1)
        self.overflow = OverflowFolder()
        self.cell: Cell | None = None
        self.reset()

    def reset(self) -> None:
        """The kernels are new."""
        self.loss: HostLostError | None = None
        self.stuck: set[int] = set()  # still in a cell that was given up on
        self._display_ids = DisplayIds()
        # What threads and child processes write between cells shows with the next one.
        self._stray: dict[int, deque[HostEvent]] = defaultdict(lambda: deque(maxlen=_STRAY_EVENTS))
        self._stray_was_cut: set[int] = set()

    async def run(self, request: Run, show: Callable[[list[Piece]], None]) -> Finished:
        self.check_alive()
        count = len(self._hosts.by_index)
        indices = parse_hosts("all" if request.hosts is None else request.hosts, count)
        if stuck := self.stuck.intersection(indices):
            raise CellError(
                f"This cell did not run: an earlier one is still running on {name_hosts(stuck)}.",
                f"Try again when it has ended. {_RESTART}",
            )
        number = next(self._numbers)
        transcript = Transcript(indices, self._display_ids)
        limit = OutputLimit(self.overflow, number, len(indices))
        cell = self.cell = Cell(number, request, indices, self._hosts, transcript, limit, show)
        if cut := self._stray_was_cut.intersection(indices):
            self._stray_was_cut -= cut
            show(
                [Note(text=f"Only the end of what {name_hosts(cut)} wrote between cells is kept.")]
            )
        for index in indices:
            for event in self._stray.pop(index, ()):
                cell.receive(index, event)
        try:
            return await cell.run()
        finally:
            self.stuck |= cell.running
            self.cell = None

    def check_alive(self) -> None:
        if self.loss:
            raise self.loss.with_traceback(None)

    def receive(self, host: int, event: HostEvent) -> None:
        if event[0] == "died":
            self._lose(host, *event[1:])
        elif self.cell and host in self.cell.running:
            self.cell.receive(host, event)
        elif event[0] == "done":
            self.stuck.discard(host)
        else:
            if len(self._stray[host]) == _STRAY_EVENTS:
                self._stray_was_cut.add(host)
            self._stray[host].append(event)

    def _lose(self, host: int, how: str, last_output: str) -> None:
        # JAX ends the other hosts soon after; only the first death is the cause.
        quoted = "".join(f"\n| {line}" for line in last_output.splitlines())
        self.loss = self.loss or HostLostError(
            f"The kernel on host {host} {how}.",
            f"Its last output:{quoted}" if quoted else "",
            f"The slice is still held. {_RESTART}",
        )
        if self.cell:
            self.cell.abort(self.loss)
