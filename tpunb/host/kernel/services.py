"""What the driver can ask of a kernel's side thread."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

import jax
import numpy as np

from tpunb.errors import TpunbError
from tpunb.host.kernel.app import HostKernel
from tpunb.host.kernel.device_memory import DeviceMemory
from tpunb.host.kernel.guard import Guard
from tpunb.host.kernel.rescue import user_variables
from tpunb.host.kernel.tracebacks import describe_stack, name_place
from tpunb.protocol.values import dump_value, load_value


class Services:
    def __init__(self, kernel: HostKernel, guard: Guard) -> None:
        self._kernel, self._guard, self._ledger = kernel, guard, guard.ledger
        self._namespace: dict[str, Any] = kernel.shell.user_ns
        self._interrupts = kernel.shell.interrupts
        self._reported_serial = 0
        self._reported_names: list[str] = []
        self.device_memory = DeviceMemory().read
        self.hold, self.stop_at, self.position = guard.hold, guard.stop_at, guard.position
        self.ledger_summary = self._ledger.summary

    def execute(self, code: str, cell: dict[str, Any]) -> None:
        self._guard.begin_cell(cell["hosts"])
        self._kernel.io_loop.add_callback(self._kernel.run_slice_cell, code, cell)

    def after_cell(self) -> dict[str, Any]:
        """Only what has changed, so that a short cell stays cheap."""
        self._guard.end_cell()
        mesh = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None
        self._kernel.shell.mesh = None if mesh is None or mesh.empty else mesh
        news: dict[str, Any] = {}
        if self._ledger.serial != self._reported_serial:
            self._reported_serial, news["ledger"] = self._ledger.serial, self._ledger.summary()
        if (names := list(user_variables(self._kernel.shell))) != self._reported_names:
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
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        return describe_stack(frame, self._kernel.shell.compile)

    def set_env(self, env: dict[str, str]) -> None:
        os.environ.update(env)

    def push(self, values: bytes) -> None:
        self._namespace.update(load_value(values))

    def pull(self, name: str) -> bytes:
        if name not in self._namespace:
            raise TpunbError(f"There is no variable {name!r}.", "Define it in a slice cell first.")
        return dump_value(self._namespace[name], convert=_to_numpy)


def _to_numpy(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        return value
    if not (value.is_fully_replicated or value.is_fully_addressable):
        raise TpunbError(
            "An array that is sharded across hosts cannot be pulled.",
            "Gather it in a slice cell with multihost_utils.process_allgather(x, tiled=True).",
        )
    return np.asarray(value)
