"""What the driver can ask of a kernel's side thread."""

from __future__ import annotations

import os
from typing import Any

import jax
import numpy as np

from tpunb.errors import TpunbError
from tpunb.host.kernel.app import HostKernel
from tpunb.host.kernel.device_memory import DeviceMemory
from tpunb.protocol.values import dump_value, load_value


class Services:
    def __init__(self, kernel: HostKernel) -> None:
        self._kernel = kernel
        self._namespace: dict[str, Any] = kernel.shell.user_ns
        self._interrupts = kernel.shell.interrupts
        self.device_memory = DeviceMemory().read

    def execute(self, code: str, cell: dict[str, Any]) -> None:
        self._kernel.io_loop.add_callback(self._kernel.run_slice_cell, code, cell)

    def interrupt(self, cell: int) -> None:
        self._interrupts.stop(cell)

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
