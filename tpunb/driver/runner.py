"""Runs cells one at a time on a set of kernels, and knows when those can run no more."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable

from tpunb.driver.cell import Cell
from tpunb.driver.hosts import HostEvent, Hosts
from tpunb.driver.ledgers import Ledgers
from tpunb.driver.overflow import OutputLimit, OverflowFolder
from tpunb.driver.transcript import DisplayIds, Transcript
from tpunb.errors import CellError, HostLostError, OutOfStepError
from tpunb.hostsets import name_hosts, parse_hosts
from tpunb.protocol.messages import Finished, Note, Output, Run
from tpunb.protocol.reports import describe_errors, without_interrupts

_STRAY_EVENTS = 200
_UNWIND_S = 1.5  # for hosts that are out of step to run their `finally` blocks
_RUNTIME_ERRORS = ("JaxRuntimeError", "XlaRuntimeError", "ValueError")  # the last from NumPy
_HALTED = re.compile(r"halted (unexpectedly|prematurely)|SLICE_FAILURE_")


class CellRunner:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._numbers = itertools.count(1)
        self._warned: set[str] = set()
        self._due: list[str] = []  # notes for the next cell
        self._said: set[str] = set()  # in this cell, since every host sends its own copy
        self.overflow = OverflowFolder()
        self.cell: Cell | None = None
        self.reset()

    def reset(self) -> None:
        """The kernels are new."""
        self.loss: HostLostError | None = None
        self.out_of_step: OutOfStepError | None = None
        self._due = [text for text in self._due if text in self._warned]
        self.halted: set[int] = set()  # hosts with a TPU core that runs nothing until a restart
        self.queue_may_drain = True
        self.ledgers = Ledgers(self._hosts)
        self.last_code = ""
        self.names: dict[int, list[str]] = {}  # each host's variables, in case it is lost
        self.raised_on: list[int] = []
        self._ledgers_changed = self._is_step_in_doubt = False
        self._unfinished: set[int] = set()  # still in a cell that was given up on
        self._display_ids = DisplayIds()
        # What threads and child processes write between cells shows with the next one.
        self._stray: dict[int, deque[HostEvent]] = defaultdict(lambda: deque(maxlen=_STRAY_EVENTS))
        self._stray_was_cut: set[int] = set()
        for host in self._hosts.by_index:
            for warning in host.warnings:
                self.warn(warning)

    def warn(self, text: str) -> None:
        """Once for the slice, with the next cell."""
        if text not in self._warned:
            self._warned.add(text)
            self._due.append(text)

    def check_alive(self) -> None:
        if self.loss:
            raise self.loss.with_traceback(None)

    def check_usable(self) -> None:
        self.check_alive()
        if self.out_of_step:
            raise OutOfStepError("This cell did not run.", str(self.out_of_step))
        if self.halted:
            raise CellError("This cell did not run.", self._describe_halt())
        if stuck := (self.cell.running if self.cell and self.cell.is_stalled else self._unfinished):
            raise CellError(
                f"This cell did not run: an earlier one is still running on {name_hosts(stuck)}.",
                "%tpu_stacks shows where. %tpu_wait joins it, and Stop there interrupts it. "
                "%tpu_restart ends it, and keeps the variables.",
            )

    async def run(self, request: Run, publish: Callable[[Output | Finished], None]) -> Finished:
        self.check_usable()
        if self._is_step_in_doubt:
            self._is_step_in_doubt, self._ledgers_changed = False, True
            await self.ledgers.refresh()
            await self._check_step(Finished(hosts=[]))
        count = len(self._hosts.by_index)
        indices = parse_hosts("all" if request.hosts is None else request.hosts, count)
        number = next(self._numbers)
        transcript = Transcript(indices, self._display_ids)
        limit = OutputLimit(self.overflow, number, len(indices))
        cell = self.cell = Cell(number, request, indices, self._hosts, transcript, limit, publish)
        self.last_code, self.queue_may_drain = request.code, True
        self._show_what_is_due(cell)
        try:
            finished = await cell.run()
            self._unfinished = set(cell.running)
            errors = without_interrupts(finished.errors) or finished.errors
            self.raised_on = sorted(host for error in errors for host in error.hosts)
            self.check_alive()
            if self.halted:
                logs = await self._hosts.call_actors("libtpu_errors")
                self._note(f"{self._describe_halt()}\n{logs[min(self.halted)]}".strip())
            await self._check_step(finished)
            return finished
        finally:
            self.cell = None

    def receive(self, host: int, event: HostEvent) -> None:
        kind = event[0]
        if kind == "died":
            self._lose(host, *event[1:])
            return
        if kind == "note":
            self._note(event[1])
            return
        if kind == "done":
            self._unfinished.discard(host)
            self._check_halt(host, event[2])
            self.names[host] = event[3].get("names", self.names.get(host, []))
        if self.cell and host in self.cell.running:
            self.cell.receive(host, event)
        elif kind not in ("done", "launched"):
            if len(self._stray[host]) == _STRAY_EVENTS:
                self._stray_was_cut.add(host)
            self._stray[host].append(event)
        if summary := event[1] if kind == "launched" else kind == "done" and event[3].get("ledger"):
            self.ledgers.note(host, summary)
            self._ledgers_changed = True

    def doubt_step(self) -> None:
        """Something outside a cell may launch a program, so look before the next one runs."""
        self._is_step_in_doubt = True

    def watch_step(self) -> None:
        """Ends a cell whose hosts wait for a launch that will never come. Call it now and then."""
        if self.cell and self._ledgers_changed and self.ledgers.mismatches(self.cell.running):
            self.cell.abort(_UNWIND_S)

    async def _check_step(self, finished: Finished) -> None:
        if not self._ledgers_changed:
            return
        self._ledgers_changed = False
        if not (mismatched := self.ledgers.mismatches(finished.still_running)):
            if not finished.still_running:
                self.ledgers.settle()
            return
        found = self.ledgers.divergences = await self.ledgers.investigate(mismatched)
        self.out_of_step = OutOfStepError(
            "The hosts are out of step: they did not launch the same cross-host programs.",
            *(divergence.description for divergence in found.values()),
            describe_errors(without_interrupts(finished.errors)),
            "Another collective would hang or give a wrong number, so cells are refused.",
            "Run %tpu_restart. It keeps the variables from before that point. Then make every "
            "host do all work on sharded arrays, even when only one prints the result.",
        )
        raise self.out_of_step

    def _show_what_is_due(self, cell: Cell) -> None:
        self._said.clear()
        while self._due:
            self._note(self._due.pop(0))
        if cut := self._stray_was_cut & cell.running:
            self._stray_was_cut -= cut
            text = f"Only the end of what {name_hosts(cut)} wrote between cells is kept."
            cell.show([Note(text=text)])
        for index in sorted(cell.running):
            for event in self._stray.pop(index, ()):
                cell.receive(index, event)

    def _note(self, text: str) -> None:
        if not self.cell:
            self._due.append(text)
        elif text not in self._said:
            self._said.add(text)
            self.cell.show([Note(text=text)])

    def _check_halt(self, host: int, error: dict[str, str] | None) -> None:
        if error and error["name"] in _RUNTIME_ERRORS and _HALTED.search(error["message"]):
            self.halted.add(host)
            self.queue_may_drain = False
            if self.cell:
                self.cell.abort(_UNWIND_S)  # the others would wait for it in a collective

    def _describe_halt(self) -> str:
        return (
            f"A TPU core on {name_hosts(self.halted)} has halted, and runs nothing more until "
            "%tpu_restart, which keeps the variables that can still be read. "
            "%tpu_fetch $TPU_LOG_DIR copies libtpu's logs here."
        )

    def _lose(self, host: int, how: str, last_output: str) -> None:
        # JAX ends the other hosts soon after; only the first death is the cause.
        quoted = "".join(f"\n| {line}" for line in last_output.splitlines())
        self.loss = self.loss or HostLostError(
            f"The kernel on host {host} {how}.",
            f"Its last output:{quoted}" if quoted else "",
            "The slice is still held. Run %tpu_restart for fresh kernels on it.",
        )
        if self.cell:
            self.cell.abort()
