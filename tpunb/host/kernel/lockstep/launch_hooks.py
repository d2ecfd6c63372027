"""Sees every program that JAX launches. All of the private JAX names for that are here."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tpunb._util.fallback import or_warn
from tpunb.host.kernel.lockstep.programs import Program, describe, hosts_of

# Called just after a launch, with the program (None if it is one host's own) and its outputs.
OnLaunch = Callable[[Program | None, Sequence[Any]], None]

_UNGUARDED = (
    "This JAX version hides its launches from tpunb. Stop is a plain interrupt, and hosts that go "
    "out of step are not noticed: after a Stop or an error on some hosts, run %tpu_restart."
)
_UNREADABLE = (
    "This JAX version hides a program from tpunb, which cannot keep the hosts in step on it: "
    "after a Stop or an error on some hosts, run %tpu_restart."
)


def install(on_launch: OnLaunch) -> bool:
    """False if this JAX does not allow it. JAX is then as it was."""
    with or_warn(_UNGUARDED), contextlib.ExitStack() as undo:
        hooks = _Hooks(undo)
        hooks.test()
        hooks.on_launch = on_launch
        undo.pop_all()
        return True
    return False


class _Hooks:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        from jax._src import tree_util
        from jax._src.interpreters import pxla

        self.on_launch: OnLaunch = lambda *_: None
        self._is_testing = True
        self._programs: weakref.WeakKeyDictionary[Any, Program | None] = weakref.WeakKeyDictionary()
        self._latest: Callable[[], Any] = lambda: None  # a weak reference to the last first call
        self._flatten = tree_util.dispatch_registry.flatten
        jax.tree_util.register_pytree_node(
            _Launched, lambda node: ([0] * node.out_tree.num_leaves, node), self._rebuild
        )
        for owner, name, wrap in (
            (pxla.ExecuteReplicated, "__call__", self._reporting_first_call),
            (pxla, "MeshExecutableFastpathData", self._reporting_fastpath_data),
        ):
            original = getattr(owner, name)
            undo.callback(setattr, owner, name, original)
            setattr(owner, name, wrap(original))

    def test(self) -> None:
        seen: list[tuple[Program | None, Sequence[Any]]] = []
        self.on_launch = lambda *launch: seen.append(launch)
        probe = jax.jit(lambda: 0)
        probe(), probe()  # a first call and a cached one take different paths
        if [(bool(program), len(outputs)) for program, outputs in seen] != [(True, 1)] * 2:
            raise LookupError(f"it reported {len(seen)} of 2 launches")
        seen[0][1][0].tpunb_serial = 0  # the ledger dates arrays this way
        self._is_testing = False

    def _reporting_first_call(self, first_call: Any) -> Any:
        @functools.wraps(first_call)
        def reporting(caller: Any, *arguments: Any) -> Any:
            if caller not in self._programs:
                self._programs[caller] = self._identify(
                    caller.xla_executable,
                    [*caller.in_handler.in_shardings, *caller.out_handler.out_shardings],
                    caller.out_handler.out_avals,
                )
            outputs = first_call(caller, *arguments)
            self._latest = weakref.ref(caller)
            self.on_launch(self._programs[caller], outputs)
            return outputs

        return reporting

    def _reporting_fastpath_data(self, fastpath_data: Any) -> Any:
        """A cached call runs in C++, which rebuilds the outputs from a tree that it was given once.

        JAX's own post-call hook would not say which program ran, and debug_nans erases it.
        """

        def reporting(executable: Any, out_tree: Any, *rest: Any) -> Any:
            caller = self._latest()
            if caller is not None and caller.xla_executable is executable:
                program = self._programs[caller]
            else:
                program = self._identify(executable, [*rest[0], *rest[1]], rest[2])
            return fastpath_data(executable, self._flatten(_Launched(program, out_tree))[1], *rest)

        return reporting

    def _rebuild(self, node: _Launched, outputs: Sequence[Any]) -> Any:
        self.on_launch(node.program, outputs)
        return node.out_tree.unflatten(outputs)

    def _identify(self, executable: Any, shardings: Any, outputs: Any) -> Program | None:
        """The test reads its program as if it spanned hosts, so that every name is tried."""
        with contextlib.nullcontext() if self._is_testing else or_warn(_UNREADABLE):
            hosts = hosts_of(shardings)
            if len(hosts) > 1 or self._is_testing:
                module = executable.hlo_modules()[0]
                shapes = [out.str_short(short_dtypes=True).partition("{")[0] for out in outputs]
                return describe(module.name, module.to_string(), shapes, hosts)
        return None


class _Launched:
    """A pytree node that reports a launch when it is rebuilt, and then vanishes."""

    def __init__(self, program: Program | None, out_tree: Any) -> None:
        self.program, self.out_tree = program, out_tree
