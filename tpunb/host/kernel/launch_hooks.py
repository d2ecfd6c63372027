"""Sees every program that JAX launches. All of the private JAX names for that are here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax


def install(on_launch: Callable[[Any], None]) -> bool:
    """Call `on_launch(executable)` after each launch. False if this JAX does not allow it."""
    seen: list[Any] = []
    listeners = [seen.append]
    try:
        _hook(lambda executable: listeners[0](executable))
        probe = jax.jit(lambda: 0)
        probe(), probe()  # a first call and a cached one take different paths
    except Exception:
        return False
    finally:
        listeners[0] = on_launch
    return len(seen) == 2


def _hook(on_launch: Callable[[Any], None]) -> None:
    from jax._src import tree_util
    from jax._src.interpreters import pxla

    class Launched:
        """A pytree node that reports a launch when it is rebuilt, and then vanishes."""

        def __init__(self, executable: Any) -> None:
            self.executable = executable

    def rebuild(executable: Any, children: tuple[Any]) -> Any:
        on_launch(executable)
        return children[0]

    jax.tree_util.register_pytree_node(Launched, lambda node: ((0,), node.executable), rebuild)

    # A cached call runs in C++, which rebuilds the outputs from a tree that Python gave it once.
    # JAX's own post-call hook would not say which program ran, and debug_nans erases it.
    fastpath_data = pxla.MeshExecutableFastpathData

    def reporting_fastpath_data(executable: Any, out_tree: Any, *rest: Any) -> Any:
        _, wrapper = tree_util.dispatch_registry.flatten(Launched(executable))
        return fastpath_data(executable, wrapper.compose(out_tree), *rest)

    first_call = pxla.ExecuteReplicated.__call__

    @functools.wraps(first_call)
    def reporting_first_call(self: Any, *arguments: Any) -> Any:
        outputs = first_call(self, *arguments)
        on_launch(self.xla_executable)
        return outputs

    pxla.MeshExecutableFastpathData = reporting_fastpath_data  # type: ignore[assignment, misc]
    pxla.ExecuteReplicated.__call__ = reporting_first_call  # type: ignore[method-assign]
