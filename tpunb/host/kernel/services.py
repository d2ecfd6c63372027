"""What the driver can ask of a kernel's side thread."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

from tpunb.host.kernel.app import HostKernel
from tpunb.host.kernel.guard import Guard
from tpunb.host.kernel.tracebacks import describe_stack, name_place
from tpunb.host.workspace import Workspace


class Services:
    def __init__(self, kernel: HostKernel, guard: Guard) -> None:
        self._kernel, self._guard, self._ledger = kernel, guard, guard.ledger
        self._interrupts = kernel.shell.interrupts
        self._reported_serial = 0
        self._reported_names: list[str] = []
        self.chip_of: dict[int, int] = {}
        self.hold, self.stop_at, self.position = guard.hold, guard.stop_at, guard.position
        self.ledger_summary = self._ledger.summary

    def execute(self, code: str, cell: dict[str, Any]) -> None:
        self._guard.begin_cell(cell["hosts"])
        self._kernel.io_loop.add_callback(self._kernel.run_slice_cell, code, cell)

    def after_cell(self) -> dict[str, Any]:
        """Only what has changed, so that a short cell stays cheap."""
        self._guard.end_cell()
        news: dict[str, Any] = {}
        if self._ledger.serial != self._reported_serial:
            self._reported_serial, news["ledger"] = self._ledger.serial, self._ledger.summary()
        if (names := list(self._kernel.shell.variables())) != self._reported_names:
            self._reported_names = news["names"] = names
        if (point := self._interrupts.stopped_at) and point.in_loop:
            place = name_place(point.filename, point.line, self._kernel.shell.compile)
            counters = ", ".join(f"{name} = {value}" for name, value in point.counters.items())
            news["stopped"] = f"after the step{counters and ' with '}{counters} ({place})"
        return news

    def interrupt(self, cell: int) -> None:
        self._interrupts.stop(cell)
        self._guard.stop_at(None, 0)

    def launches_after(self, hosts: str, count: int) -> list[tuple[int, int, str]]:
        return [(e.count, e.digest, e.program.label) for e in self._ledger.after(hosts, count)]

    def stack(self) -> str:
        if not self._kernel.shell.is_in_cell:
            return ""
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        return describe_stack(frame, self._kernel.shell.compile)

    def set_env(self, env: dict[str, str]) -> None:
        os.environ.update(env)

    def name_chips(self, by_device: dict[int, int]) -> None:
        self.chip_of.update(by_device)

    def use_packages(self, modules: list[str]) -> list[str]:
        """Returns those that were imported before, and so stay as they were until a restart."""
        Workspace.of_this_kernel().extend_path()
        return [name for name in modules if name in sys.modules]

    def comm_input(self, key: str, data: str, buffers: list[bytes]) -> None:
        kernel = self._kernel
        kernel.io_loop.add_callback(
            kernel.session.comms.receive, kernel.comm_manager, key, data, buffers
        )
