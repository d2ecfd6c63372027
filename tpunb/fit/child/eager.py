"""What the cell runs outside a trace, which the slice's devices cannot do.

Under `jax.set_mesh` even `jax.random.key(0)` would run on them. Such work is done on the CPU, and
an array that is placed on the slice becomes a `ShapeDtypeStruct`, which is all that `lower` needs.
JAX has no public hook for this, so this file holds the private names.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any
from unittest import mock

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

UNAVAILABLE = (
    f"With JAX {jax.__version__}, the cell cannot make arrays under jax.set_mesh or on the slice. "
    "Make constants and keys before it, and the rest with jax.eval_shape."
)


@contextlib.contextmanager
def off_the_slice(device: Any) -> Iterator[bool]:
    """Yields whether it works with this JAX. If not, JAX is left as it was."""
    with contextlib.ExitStack() as patches:
        try:
            is_eager = import_module("jax._src.core").trace_state_clean
            pjit = import_module("jax._src.pjit")
            run, put = _running(pjit._run_python_pjit, is_eager), _putting(jax.device_put, is_eager)
            patches.enter_context(mock.patch.object(pjit, "_run_python_pjit", run))
            patches.enter_context(mock.patch.object(jax, "device_put", put))
            with jax.set_mesh(jax.sharding.Mesh([device], "d")):
                works = int(jax.jit(lambda n: n + 1)(1)) == 2
        except Exception:
            works = False
        if not works:
            patches.close()
        yield works


def _running(original: Callable[..., Any], is_eager: Callable[[], bool]) -> Callable[..., Any]:
    def run(call: Any, flat: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if not is_eager():
            return original(call, flat, function, args, kwargs)
        jaxpr = call.params["jaxpr"]
        shardings = list(map(_placement, jaxpr.out_avals, call.params["out_shardings"]))
        stays_abstract = any(shardings) or any(isinstance(a, jax.ShapeDtypeStruct) for a in flat)
        if not stays_abstract and jax.sharding.get_abstract_mesh().empty:
            return original(call, flat, function, args, kwargs)
        outputs = call.out_tree.unflatten(map(_shape, jaxpr.out_avals, shardings))
        if not stays_abstract:
            # It has been traced, so it fails only if it needs the mesh. The shapes must then do.
            with contextlib.suppress(Exception), jax.set_mesh(None):
                outputs = function(*args, **kwargs)
        return outputs, jax.tree.leaves(outputs), call.out_tree, flat, jaxpr, None, None, []

    return run


def _putting(original: Callable[..., Any], is_eager: Callable[[], bool]) -> Callable[..., Any]:
    def put(x: Any, device: Any = None, **options: Any) -> Any:
        def place(target: Any, part: Any) -> Any:
            if getattr(target, "platform", None) == "tpu":
                target = jax.sharding.SingleDeviceSharding(target)
            if not isinstance(target, Sharding | PartitionSpec):
                return original(part, target, **options)
            return jax.tree.map(lambda a: _shape(a, target), jax.eval_shape(lambda a: a, part))

        if device is None or not is_eager():
            return original(x, device, **options)
        return jax.tree.map(place, device, x)

    return put


def _placement(aval: Any, declared: Any) -> Any:
    if isinstance(declared, Sharding):
        return declared
    if any(aval.sharding.spec):  # explicit sharding
        return NamedSharding(jax.sharding.get_mesh(), aval.sharding.spec)
    return None


def _shape(like: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
