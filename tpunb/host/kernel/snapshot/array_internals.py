"""What a restart needs of an array that JAX has no public way to."""

from __future__ import annotations

from typing import Any

from tpunb._util.fallback import or_warn


def with_flags(array: Any, shards: list[Any], weak_type: bool, committed: bool) -> Any:
    """Both change what later programs compute."""
    with or_warn(
        "With this JAX, a restart makes weakly typed arrays strong, and commits each array to "
        "its devices."
    ):
        aval = array.aval.update(weak_type=weak_type)
        return type(array)(aval, array.sharding, shards, committed=committed)
    return array


def reduce_unreduced(array: Any) -> tuple[Any, ...]:
    """From JAX 0.12, such an array wraps a plain one that has a row for each addend."""
    return type(array), (array._hi_aval, array._lo_val)
