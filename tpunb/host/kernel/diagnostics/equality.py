"""Describes values so that hosts can be compared. It launches nothing that communicates."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import operator
import reprlib
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from IPython.display import display

from tpunb.host.kernel.diagnostics.cell_names import names_changed_by
from tpunb.host.kernel.shell import HostShell
from tpunb.host.kernel.snapshot import array_store
from tpunb.protocol import host_calls as calls
from tpunb.protocol.arrays import as_bytes, bounds_of, is_raw
from tpunb.protocol.leaves import LEAVES_TYPE, Leaf

_SMALL = 8  # elements
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, range, itertools.count)


class SmallVariables:
    def __init__(self, shell: HostShell) -> None:
        self._shell = shell

    def describe(self, call: calls.DescribeSmallVariables) -> dict[str, str]:
        variables, found = self._shell.variables(), {}
        changed = names_changed_by(self._shell.transform_cell(call.code), self._shell.user_ns)
        for name in changed & variables.keys():
            with contextlib.suppress(Exception):  # a user's own __len__ or __repr__
                found[name] = _describe_small(variables[name])
        return found


def show_leaves(values: dict[str, Any], names: list[str]) -> None:
    """The cell behind %tpu_check."""
    leaves = {name: _leaves(values[name]) for name in names if name in values}
    display({LEAVES_TYPE: leaves}, raw=True)


def _describe_small(value: Any) -> str:
    """Empty if it is not small, or cannot be read at once."""
    if isinstance(value, jax.Array):
        value = _key_data(value)
        is_here = value.is_fully_addressable or value.is_fully_replicated
        if value.size > _SMALL or not is_here or value.is_deleted() or not value.is_ready():
            return ""
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= _SMALL else ""
    if isinstance(value, np.random.Generator):
        return f"in state {zlib.crc32(repr(value.bit_generator.state).encode()):08x}"
    if isinstance(value, _PLAIN):
        return reprlib.repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, list | tuple | dict | set):
        items = value.values() if isinstance(value, dict) else value
        is_shown = len(value) <= _SMALL and all(isinstance(item, _PLAIN) for item in items)
        return reprlib.repr(value) if is_shown else f"{len(value):,} long"
    if inspect.isgenerator(value):
        counters = inspect.getgeneratorlocals(value).items()
        return ", ".join(f"at {name} = {count}" for name, count in counters if type(count) is int)
    if isinstance(value, Iterator) and (left := operator.length_hint(value, -1)) >= 0:
        return f"{left:,} from its end"
    return ""


def _leaves(tree: Any) -> list[Leaf]:
    flat = jax.tree_util.tree_flatten_with_path(tree, is_leaf=lambda node: node is None)[0]
    return [_leaf(jax.tree_util.keystr(path), value) for path, value in flat]


def _leaf(path: str, value: Any) -> Leaf:
    if isinstance(value, jax.Array):
        if value.is_deleted():
            return Leaf(path, "donated or deleted", None)
        value = _key_data(value)
        shards = [] if array_store.is_unreduced(value) else value.addressable_shards
        parts = [
            _part(str(bounds_of(shard.index, value.shape)), array_store.to_numpy(shard.data))
            for shard in shards
        ]
        return Leaf(path, f"{value.dtype}{list(value.shape)}", sorted(set(parts)))
    if isinstance(value, np.ndarray) and is_raw(value.dtype):
        return Leaf(path, f"{value.dtype}{list(value.shape)}", [_part("", value)])
    with contextlib.suppress(Exception):
        from ray import cloudpickle

        data = repr(value).encode() if isinstance(value, _PLAIN) else cloudpickle.dumps(value)
        return Leaf(path, type(value).__name__, [("", zlib.crc32(data), reprlib.repr(value))])
    return Leaf(path, f"a {type(value).__name__}, which cannot be pickled", None)


def _part(where: str, values: np.ndarray) -> tuple[str, int, str]:
    first = [str(value) for value in values.flat[:3]] + ["…"] * (values.size > 3)
    text = f"[{', '.join(first)}]" if values.ndim else first[0]
    return where, zlib.crc32(as_bytes(values)), text


def _key_data(array: Any) -> Any:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array
