"""Saves a kernel's variables for the next one. It runs beside a cell, so a hung host can too."""

from __future__ import annotations

import functools
import math
import os
import pickle
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tpunb.errors import TpunbError
from tpunb.host.kernel.diagnostics.cell_names import names_set_by
from tpunb.host.kernel.lockstep.ledger import Ledger
from tpunb.host.kernel.reload.reloader import Reloader
from tpunb.host.kernel.saves.stopped_function import StoppedFunction
from tpunb.host.kernel.shell import HostShell
from tpunb.host.kernel.snapshot import array_store, pickling, registrations
from tpunb.host.kernel.snapshot.folder import SnapshotFolder
from tpunb.host.kernel.snapshot.lost_parts import LostParts, NotKept
from tpunb.host.kernel.snapshot.process_state import ProcessState
from tpunb.host.startup import is_emulated
from tpunb.host.workspace import Workspace
from tpunb.protocol import host_calls as calls
from tpunb.protocol.objects import Side

_FROM_BAD_CELL = "the cell that went out of step set it, so it may be wrong"

# Pickles one variable, and passes each array in it to the function.
Dump = Callable[[str, Any, Callable[[Any], None]], object]


class VariableSnapshot:
    def __init__(
        self, shell: HostShell, ledger: Ledger, reloader: Reloader, stopped: StoppedFunction
    ) -> None:
        self._stopped = stopped
        self._shell, self._ledger, self._reloader = shell, ledger, reloader
        sharers = jax.process_count() if is_emulated(os.environ) else 1
        self._workspace = Workspace.of_this_kernel()
        self._folder = SnapshotFolder(self._workspace, sharers)
        self.side = Side(shell.user_ns, "ray.cloudpickle")  # on every host, whatever its image
        self.process_state = ProcessState(shell)
        self._surveyed: dict[str, Any] = {}
        self._lost = LostParts()
        self.mesh: Any = None
        registrations.watch()
        if hasattr(jax.sharding, "get_mesh"):
            shell.events.register("post_execute", self._note_mesh)

    def count_queued(self, call: calls.CountQueued) -> int:
        first_unsound = self._ledger.first_after(call.in_step_until)
        return sum(
            getattr(array, "tpunb_serial", math.inf) < first_unsound
            and array_store.is_computing(array)
            for array in jax.live_arrays()
        )

    def survey(self, call: calls.SurveyVariables) -> dict[str, str | None]:
        self._surveyed = self._shell.variables()
        lost = self._lost = LostParts()

        def dump(_: str, value: Any, check: Callable[[Any], None]) -> None:
            pickling.dumps(value, self.side, check, lost=lost)

        reasons = self.find_reasons(self._surveyed, call, dump, lost)
        return dict.fromkeys(self._surveyed) | self.process_state.libraries.losses() | reasons

    def find_reasons(
        self, variables: dict[str, Any], asked: calls.SurveyVariables, dump: Dump, lost: LostParts
    ) -> dict[str, str]:
        """Why variables, or parts of them, cannot be kept. `lost` gains the parts."""
        first_unsound = self._ledger.first_after(asked.in_step_until)
        deadline = time.monotonic() + asked.patience_s
        suspects = names_set_by(self._shell.transform_cell(asked.suspect_code))

        def check(is_suspect: bool, array: Any) -> None:
            if isinstance(array, jax.Array):
                if reason := array_store.unreadable(array, deadline, first_unsound):
                    raise NotKept(reason)
                if is_suspect and not hasattr(array, "tpunb_serial"):
                    raise NotKept(_FROM_BAD_CELL)

        reasons: dict[str, str] = {}
        for name, value in variables.items():
            own_check = functools.partial(check, name in suspects)
            earlier = dict(lost.markers)
            found = lost.find(name, value, functools.partial(_attempt, dump, name, own_check))
            is_doubted = _FROM_BAD_CELL in found.values() or (
                name in suspects and name not in found and _holds_host_numbers(value)
            )
            if is_doubted:  # another variable may hold one of its parts, and be sound
                lost.markers = earlier
            reasons |= {name: _FROM_BAD_CELL} if is_doubted else found
        return reasons

    def save(self, call: calls.SaveVariables) -> None:
        kept = {n: value for n, value in self._surveyed.items() if n not in call.leave_out}
        self._surveyed = {}
        self._workspace.discard_snapshot()
        self._write(kept)
        self._lost = LostParts()
        self._workspace.keep_snapshot()

    def load(self, call: calls.LoadVariables) -> dict[str, str] | None:
        folder, side = self._folder.find(), self.side
        if not (folder / "variables").exists():
            return None
        saved = pickle.loads((folder / "variables").read_bytes())
        if saved["process_index"] != jax.process_index():
            raise TpunbError("The hosts came back in another order.")
        self.process_state.restore(saved["process"])
        self._reloader.imported |= saved["imported"]
        with (folder / "arrays").open("rb") as file:
            table = pickling.loads(saved["table"], side, int)
            fetch = functools.cache(lambda number: array_store.read(file, table[number]))
            variables, failures = pickling.load_variables(saved["variables"], side, fetch)
            self._stopped.waiting = pickling.loads(saved["stopped"], side, fetch)
        side.namespace.update(variables)
        self.process_state.restore_random(saved["process"])
        if saved["mesh"]:
            self.set_mesh(pickling.loads(saved["mesh"], side, int))
        return failures

    def set_mesh(self, mesh: Any) -> None:
        self.mesh = mesh
        self._shell.kernel.io_loop.add_callback(jax.sharding.set_mesh, mesh)  # it is set by thread

    def forget(self, call: calls.ForgetVariables) -> None:
        self._surveyed = {}
        self._lost = LostParts()
        for name in call.names:
            self.side.namespace.pop(name, None)

    def _note_mesh(self) -> None:
        """Only the cells' own thread can see what jax.set_mesh set."""
        mesh = jax.sharding.get_mesh()
        self.mesh = None if mesh.empty else mesh

    def _write(self, kept: dict[str, Any]) -> None:
        arrays: dict[int, tuple[int, Any]] = {}

        def dumps(value: Any) -> bytes:
            def store(array: Any) -> int:
                return arrays.setdefault(id(array), (len(arrays), array))[0]

            return pickling.dumps(value, self.side, store, lost=self._lost)

        saved = {
            "process_index": jax.process_index(),
            "process": self.process_state.capture(kept),
            "imported": self._reloader.imported,
            "mesh": self.mesh and dumps(self.mesh),
            "variables": (together := dumps(kept)),  # one pickle keeps what they share
            "stopped": dumps(self._stopped.waiting),
        }
        needed = sum(array_store.stored_bytes(array) for _, array in arrays.values())
        folder = self._folder.create(needed + len(together))
        with (folder / "arrays").open("wb") as file:
            saved["table"] = dumps([array_store.write(file, array) for _, array in arrays.values()])
        (folder / "variables").write_bytes(pickle.dumps(saved))


def _attempt(dump: Dump, name: str, check: Callable[[Any], None], value: Any) -> None:
    dump(name, value, check)


def _holds_host_numbers(value: Any) -> bool:
    """Such as `float(loss)`. Unlike a JAX array, it does not say when it was made."""
    return any(isinstance(leaf, float | np.ndarray | np.inexact) for leaf in jax.tree.leaves(value))
