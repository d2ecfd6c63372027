"""Sees every program that JAX launches. All of the private JAX names for that are here."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tpunb.host.kernel.programs import Program, identify

# Called just after a launch, with the program (None if it is one host's own) and its outputs.
OnLaunch = Callable[[Program | None, Sequence[Any]], None]


def install(on_launch: OnLaunch) -> bool:
    """False if this JAX does not allow it. `on_launch` is then never called."""
    seen: list[Sequence[Any]] = []
    listener: list[OnLaunch] = [lambda _, outputs: seen.append(outputs)]
    try:
        _hook(listener)
        probe = jax.jit(lambda: 0)
        probe(), probe()  # a first call and a cached one take different paths
        works = [len(outputs) for outputs in seen] == [1, 1]
        seen[0][0].tpunb_serial = 0  # the ledger dates arrays this way
    except Exception:
        works = False
    listener[0] = on_launch if works else lambda *_: None
    return works


def _hook(listener: list[OnLaunch]) -> None:
    from jax._src import tree_util
    from jax._src.interpreters import pxla

    class Launched:
        """A pytree node that reports a launch when it is rebuilt, and then vanishes."""

        def __init__(self, program: Program | None, out_tree: Any) -> None:
            self.program, self.out_tree = program, out_tree

    def rebuild(node: Launched, outputs: Sequence[Any]) -> Any:
        listener[0](node.program, outputs)
        return node.out_tree.unflatten(outputs)

    jax.tree_util.register_pytree_node(
        Launched, lambda node: ([0] * node.out_tree.num_leaves, node), rebuild
    )
    programs: weakref.WeakKeyDictionary[Any, Program | None] = weakref.WeakKeyDictionary()
    first_call, fastpath_data = pxla.ExecuteReplicated.__call__, pxla.MeshExecutableFastpathData

    @functools.wraps(first_call)
    def reporting_first_call(self: Any, *arguments: Any) -> Any:
        if self not in programs:
            shardings = [*self.in_handler.in_shardings, *self.out_handler.out_shardings]
            programs[self] = identify(self.xla_executable, shardings, self.out_handler.out_avals)
        outputs = first_call(self, *arguments)
        latest[:] = [weakref.ref(self)]
        listener[0](programs[self], outputs)
        return outputs

    latest: list[weakref.ref[Any]] = []

    # A cached call runs in C++, which rebuilds the outputs from a tree that Python gave it once.
    # JAX's own post-call hook would not say which program ran, and debug_nans erases it.
    def reporting_fastpath_data(executable: Any, out_tree: Any, *rest: Any) -> Any:
        caller = latest[0]() if latest else None
        if caller is not None and caller.xla_executable is executable:
            program = programs[caller]
        else:
            in_shardings, out_shardings, out_avals = rest[:3]
            program = identify(executable, [*in_shardings, *out_shardings], out_avals)
        _, reporting_tree = tree_util.dispatch_registry.flatten(Launched(program, out_tree))
        return fastpath_data(executable, reporting_tree, *rest)

    pxla.MeshExecutableFastpathData = reporting_fastpath_data  # type: ignore[assignment, misc]
    pxla.ExecuteReplicated.__call__ = reporting_first_call  # type: ignore[method-assign]
