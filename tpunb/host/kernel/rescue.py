"""Saves a kernel's variables for the next one. It runs beside a cell, so a hung host can too."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import os
import pickle
import sys
import time
import types
from typing import Any

import jax
import numpy as np

from tpunb.host.kernel import array_store, registrations
from tpunb.host.kernel.ledger import Ledger
from tpunb.host.kernel.reloading import Reloader
from tpunb.host.kernel.shell import HostShell
from tpunb.host.kernel.snapshot_folder import SnapshotFolder
from tpunb.host.kernel.surroundings import Surroundings
from tpunb.host.startup import is_emulated
from tpunb.host.workspace import Workspace

_DRAIN_S = 30  # for arrays that the ledger has not dated, which may never be ready
_FROM_BAD_CELL = "the cell that went out of step set it, so it may be wrong"


class _NotKept(Exception):
    pass


class Rescue:
    def __init__(self, shell: HostShell, ledger: Ledger, reloader: Reloader) -> None:
        self._shell, self._ledger, self._reloader = shell, ledger, reloader
        sharers = jax.process_count() if is_emulated(os.environ) else 1
        self._folder = SnapshotFolder(Workspace.of_this_kernel(), sharers)
        self._surroundings = Surroundings(shell)
        self._surveyed: dict[str, Any] = {}
        self._mesh: Any = None
        registrations.watch()
        if hasattr(jax.sharding, "get_mesh"):
            shell.events.register("post_execute", self._note_mesh)

    def count_queued(self, in_step_until: dict[str, int]) -> int:
        """The arrays that are sure to become ready, since every host has launched their step."""
        first_unsound = self._ledger.first_after(in_step_until)
        return sum(
            getattr(array, "tpunb_serial", math.inf) < first_unsound
            and array_store.is_computing(array)
            for array in jax.live_arrays()
        )

    def survey(self, in_step_until: dict[str, int], suspect_code: str) -> dict[str, str | None]:
        """Each variable, with the reason if it cannot be kept.

        `in_step_until` has the last sound launch among each set of hosts that diverged, and
        `suspect_code` is the cell that did so, if it may have computed wrong numbers.
        """
        from tpunb.host.kernel import pickling

        first_unsound = self._ledger.first_after(in_step_until)
        deadline = time.monotonic() + _DRAIN_S
        suspects = _names_set_by(self._shell.transform_cell(suspect_code))

        def check(is_suspect: bool, array: Any) -> None:
            if isinstance(array, jax.Array):
                if reason := array_store.unreadable(array, deadline, first_unsound):
                    raise _NotKept(reason)
                if is_suspect and not hasattr(array, "tpunb_serial"):
                    raise _NotKept(_FROM_BAD_CELL)

        reasons: dict[str, str | None] = {}
        self._surveyed = self._shell.variables()
        for name, value in self._surveyed.items():
            reasons[name] = None
            try:
                pickling.dumps(
                    value, self._shell.user_ns, functools.partial(check, name in suspects)
                )
                if name in suspects and _holds_host_numbers(value):
                    reasons[name] = _FROM_BAD_CELL
            except _NotKept as reason:
                reasons[name] = str(reason)
            except Exception as error:
                reasons[name] = (str(error).splitlines() or [type(error).__name__])[0][:120]
        return reasons

    def save(self, leave_out: list[str]) -> None:
        kept = {name: value for name, value in self._surveyed.items() if name not in leave_out}
        self._surveyed = {}
        self.discard_snapshot()
        try:
            self._write(kept)
        except BaseException:
            self.discard_snapshot()
            raise

    def load(self) -> dict[str, str]:
        """Returns the variables that did not come back, with the reasons."""
        from tpunb.host.kernel import pickling

        folder = self._folder.find()
        saved = pickle.loads((folder / "variables").read_bytes())
        if saved["process_index"] != jax.process_index():
            return dict.fromkeys(saved["alone"], "the hosts came back in another order")
        self._surroundings.restore(saved["surroundings"])
        self._reloader.imported |= saved["imported"]
        namespace, failures = self._shell.user_ns, {}
        with (folder / "arrays").open("rb") as file:
            table = pickling.loads(saved["table"], namespace, int)
            fetch = functools.cache(lambda number: array_store.read(file, table[number]))
            try:
                namespace.update(pickling.loads(saved["together"], namespace, fetch))
            except Exception:
                for name, data in saved["alone"].items():
                    try:
                        namespace[name] = pickling.loads(data, namespace, fetch)
                    except Exception as error:
                        failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        self._surroundings.restore_random(saved["surroundings"])
        if saved["mesh"]:
            mesh = pickling.loads(saved["mesh"], namespace, int)
            self._shell.kernel.io_loop.add_callback(jax.set_mesh, mesh)  # it is set by thread
        return failures

    def discard_snapshot(self, forget: tuple[str, ...] = ()) -> None:
        self._surveyed = {}
        self._folder.remove()
        for name in forget:
            self._shell.user_ns.pop(name, None)

    def _note_mesh(self) -> None:
        """Only the cells' own thread can see what jax.set_mesh set."""
        mesh = jax.sharding.get_mesh()
        self._mesh = None if mesh.empty else mesh

    def _write(self, kept: dict[str, Any]) -> None:
        from tpunb.host.kernel import pickling

        arrays: dict[int, tuple[int, Any]] = {}

        def dumps(value: Any) -> bytes:
            def store(array: Any) -> int:
                return arrays.setdefault(id(array), (len(arrays), array))[0]

            return pickling.dumps(value, self._shell.user_ns, store)

        modules = [value for value in kept.values() if isinstance(value, types.ModuleType)]
        saved = {
            "process_index": jax.process_index(),
            "surroundings": self._surroundings.capture({module.__name__ for module in modules}),
            "imported": self._reloader.imported,
            "mesh": self._mesh and dumps(self._mesh),
            # One pickle keeps what variables share. The separate ones serve if it will not load.
            "together": dumps(kept),
            "alone": {name: dumps(value) for name, value in kept.items()},
        }
        needed = sum(array_store.stored_bytes(array) for _, array in arrays.values())
        folder = self._folder.create(needed + 2 * sys.getsizeof(saved["together"]))
        with (folder / "arrays").open("wb") as file:
            saved["table"] = dumps([array_store.write(file, array) for _, array in arrays.values()])
        (folder / "variables").write_bytes(pickle.dumps(saved))


def _names_set_by(code: str) -> set[str]:
    """Assigned, or changed in place as by `losses.append(x)`."""
    names = set()
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(code)):
            changed = node.func if isinstance(node, ast.Call) else node
            if isinstance(getattr(node, "ctx", None), ast.Store) or (
                changed is not node and isinstance(changed, ast.Attribute)
            ):
                while isinstance(changed, ast.Attribute | ast.Subscript):
                    changed = changed.value
                names.add(getattr(changed, "id", ""))
    return names


def _holds_host_numbers(value: Any) -> bool:
    """Such as `float(loss)`. Unlike a JAX array, it does not say when it was made."""
    return any(isinstance(leaf, float | np.ndarray | np.inexact) for leaf in jax.tree.leaves(value))
