"""Reloads synced modules before the next cell, so that no old code runs, jitted or not."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import linecache
import sys
import types
from pathlib import Path
from typing import Any

_SHARED_BY_CHANCE = (type(None), bool, int, float, str, bytes, tuple)


class Reloader:
    def __init__(self, namespace: dict[str, Any], work: Path) -> None:
        self._namespace, self._work = namespace, str(work)
        self._changed: set[str] = set()
        self._earlier_objects: dict[Any, Any] = {}
        self._wrapped: dict[tuple[str, str], list[Any]] = {}
        self._imported: dict[str, tuple[str, str]] = {}  # by `from … import` in a cell

    def note_change(self, path: Path) -> None:
        self._changed.add(str(path))

    def visit(self, tree: ast.Module) -> ast.Module:
        """IPython calls this with each cell."""
        for node in tree.body:
            if isinstance(node, ast.ImportFrom) and node.module:
                self._imported.update(
                    {a.asname or a.name: (node.module, a.name) for a in node.names}
                )
        return tree

    def own_modules(self) -> dict[str, types.ModuleType]:
        return {
            name: module
            for name, module in list(sys.modules.items())
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(self._work)
        }

    def reload(self) -> None:
        """If an edited module raises, so does every cell until it is mended."""
        if not (changed := set(self._changed)):
            return
        importlib.invalidate_caches()
        modules = self.own_modules()
        is_stale: dict[str, bool] = {}

        def visit(name: str) -> bool:
            """Reloads what it imports first, and then itself if any of those, or it, changed."""
            if name not in is_stale:
                is_stale[name], module, file = False, modules[name], str(modules[name].__file__)
                linecache.checkcache(file)
                if not Path(file).exists():
                    is_stale[name] = True
                    del sys.modules[name]
                elif sum(map(visit, _imports_of(module) & modules.keys())) or file in changed:
                    is_stale[name] = True
                    self._reload(module)
            return is_stale[name]

        try:
            if sum(map(visit, modules)) and "jax" in sys.modules:
                sys.modules["jax"].clear_caches()
        except BaseException:
            self._changed |= {str(modules[name].__file__) for name in is_stale if is_stale[name]}
            raise
        self._changed -= changed

    def _reload(self, module: types.ModuleType) -> None:
        from IPython.extensions.autoreload import superreload, update_generic

        before = dict(vars(module))
        superreload(module, importlib.reload, self._earlier_objects)  # edits old objects in place
        for name, old in before.items():
            new = vars(module).get(name, old)
            # That leaves out a function inside a wrapper such as jax.jit.
            if (
                callable(old)
                and isinstance(inner := _unwrap(old), types.FunctionType)
                and inner is not old
            ):
                generations = self._wrapped.setdefault((module.__name__, name), [])
                generations += [inner] * (inner.__module__ == module.__name__)
                for generation in generations:
                    update_generic(generation, _unwrap(new))
            for variable, value in list(self._namespace.items()):
                was_imported = self._imported.get(variable) == (module.__name__, name)
                if value is old and (
                    was_imported
                    or (
                        variable == name
                        and not isinstance(old, _SHARED_BY_CHANCE)
                        and not name.startswith("__")
                    )
                ):
                    self._namespace[variable] = new


def _unwrap(value: Any) -> Any:
    return _unwrap(value.__wrapped__) if "__wrapped__" in getattr(value, "__dict__", {}) else value


def _imports_of(module: types.ModuleType) -> set[str]:
    file, names = str(module.__file__), set()
    for node in ast.walk(ast.parse(Path(file).read_bytes(), file)) if file.endswith(".py") else ():
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.__package__
            )
            names |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
    return names
