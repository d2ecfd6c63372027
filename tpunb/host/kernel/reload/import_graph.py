"""Which modules an edit concerns, and the order in which they must run again."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any


def concerned_by(files: set[str], modules: Mapping[str, ModuleType]) -> list[str]:
    """The modules in those files and all that import them, in the order of `modules`."""
    found = {name for name, module in modules.items() if module.__file__ in files}
    if not found:
        return []
    imports = {name: set(_imports_of(module, modules)) for name, module in modules.items()}
    while more := {name for name in modules.keys() - found if imports[name] & found}:
        found |= more
    return [name for name in modules if name in found]


def run_in_import_order(names: Sequence[str], run: Callable[[str], None]) -> None:
    """Runs each module at the statement that imports it, as Python would the first time.

    No fixed order will do, since a package and its modules often import from each other.
    `names` are in the order of sys.modules, which is that in which they finished.
    """
    waiting, thread, real_import = set(names), threading.get_ident(), builtins.__import__

    def reach(dotted: str) -> None:
        for name in _with_parents(dotted):
            if name in waiting:
                waiting.remove(name)
                try:
                    run(name)
                except BaseException:
                    waiting.add(name)  # or an importer's `except` would leave old code in use
                    raise

    def importing(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if threading.get_ident() == thread:
            package = globals["__package__"] if level else None
            base = importlib.util.resolve_name("." * level + name, package)
            for wanted in (base, *(f"{base}.{member}" for member in fromlist or ())):
                reach(wanted)
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = importing
    try:
        for name in reversed(names):
            reach(name)
    finally:
        builtins.__import__ = real_import


def _imports_of(module: ModuleType, known: Mapping[str, ModuleType]) -> Iterator[str]:
    file = Path(str(module.__file__))
    if file.suffix != ".py" or not file.exists():
        return
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from [alias.name] if alias.asname else _with_parents(alias.name)
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.__package__)
            for alias in node.names:
                yield member if (member := f"{base}.{alias.name}") in known else base


def _with_parents(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)
