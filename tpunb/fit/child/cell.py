"""Runs the cell, and takes the program that it ends in."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

FILE = "<cell>"
_KEEP = "_tpunb_keep"


def lower_cell(source: str, devices: Sequence[Any]) -> jax.stages.Lowered:
    source = f"\n{source}"  # below the magic's line, as in the editor
    linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
    tree, kept = ast.parse(source, FILE), []
    _keep_last_value(tree.body)

    def keep(value: Any) -> Any:
        # Lowered here, while the cell's `with` blocks still hold.
        stage = value.lower() if hasattr(value, "lower") and not hasattr(value, "trace") else value
        kept.append(getattr(stage, "lowered", stage))  # NNX and Equinox wrap JAX's
        return value

    scope = {"__name__": "__main__", "devices": np.array(devices), _KEEP: keep}
    exec(compile(ast.fix_missing_locations(tree), FILE, "exec", dont_inherit=True), scope)
    if not (kept and isinstance(kept[-1], jax.stages.Lowered)):
        raise TypeError("The cell must end in a lowered program: jax.jit(step).lower(shapes…)")
    return kept[-1]


def _keep_last_value(block: list[ast.stmt]) -> None:
    match block[-1:]:
        case [ast.With(body=body)]:
            _keep_last_value(body)
        case [ast.If(body=body, orelse=otherwise)]:
            _keep_last_value(body)
            _keep_last_value(otherwise)
        case [ast.Expr() | ast.Assign() as last]:
            call = ast.Call(ast.Name(_KEEP, ast.Load()), [_before_compile(last.value)], [])
            last.value = ast.copy_location(call, last.value)


def _before_compile(value: ast.expr) -> ast.expr:
    """`lowered`, from `lowered.compile().memory_analysis()`."""
    match value:
        case ast.Call(ast.Attribute(inner, "compile" | "memory_analysis"), [], []):
            return _before_compile(inner)
    return value
