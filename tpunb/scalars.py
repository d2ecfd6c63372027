"""`tpunb.log`. A host's kernel gives it somewhere to go."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

sink: Callable[[Any, dict[str, Any]], None] | None = None


def log(step: Any = None, **values: Any) -> None:
    """Records scalars from a slice cell or a submitted script, for its curves.

    It does not wait for the device. If several hosts log one name, the lowest one's is kept.
    Anywhere else it records nothing, and warns once.

    Args:
        step: Where the points go on the x axis. By default each name counts its own from 0.
        **values: Numbers, or JAX or NumPy arrays of one element, by the name of their curve.

    Raises:
        TpunbError: A value is not one real number, or this is inside `jax.jit`.

    Example:
        tpunb.log(step=step, loss=loss, **{"eval/accuracy": accuracy})
    """
    if sink:
        sink(step, values)
    else:
        warnings.warn("tpunb.log records nothing outside a slice's kernel.", stacklevel=1)
