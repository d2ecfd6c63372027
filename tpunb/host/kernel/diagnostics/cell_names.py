"""Which variables a cell can have changed, from its source."""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any


def names_set_by(code: str) -> set[str]:
    """Assigned, or changed in place as by `losses.append(x)`."""
    names = set()
    for node in _nodes(code):
        changed = node.func if isinstance(node, ast.Call) else node
        if isinstance(getattr(node, "ctx", None), ast.Store) or (
            changed is not node and isinstance(changed, ast.Attribute)
        ):
            while isinstance(changed, ast.Attribute | ast.Subscript):
                changed = changed.value
            names.add(getattr(changed, "id", ""))
    return names


def names_changed_by(code: str, namespace: Mapping[str, Any]) -> set[str]:
    """Also the iterators that it uses, and the globals that the functions it uses assign."""
    names = names_set_by(code)
    for name in {node.id for node in _nodes(code) if isinstance(node, ast.Name)}:
        if isinstance(value := namespace.get(name), Iterator):
            names.add(name)
        elif isinstance(value, FunctionType) and value.__globals__ is namespace:
            names |= {s.argval for s in dis.get_instructions(value) if s.opname == "STORE_GLOBAL"}
    return names


def _nodes(code: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(code)))
    except SyntaxError:
        return []
