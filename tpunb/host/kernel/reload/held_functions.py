"""Functions that outlive a reload under no name of their module, such as a factory's `step`."""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class HeldFunctions:
    def __init__(self) -> None:
        self._told_of: weakref.WeakSet[FunctionType] = weakref.WeakSet()

    @contextlib.contextmanager
    def updated_after(self, modules: Iterable[ModuleType]) -> Iterator[None]:
        """Around a reload. Each function that it missed takes its new code, or is named."""
        scopes = {m.__file__: vars(m) for m in modules if str(m.__file__).endswith(".py")}
        earlier = weakref.WeakKeyDictionary(
            {
                found: found.__code__
                for found in gc.get_referrers(*scopes.values())
                if isinstance(found, FunctionType)
                and found.__globals__ is scopes.get(found.__code__.co_filename)
            }
        )
        yield
        gc.collect()  # nobody needs to hear of a function that nothing uses
        current = {file: _code_by_name(str(file)) for file in scopes}
        stuck = [
            function
            for function, code in list(earlier.items())
            if function.__code__ is code
            and not _update(function, current[code.co_filename])
            and function not in self._told_of
        ]
        self._told_of.update(stuck)
        for name in sorted({f"{f.__globals__['__name__']}.{_name_of(f)}" for f in stuck}):
            print(
                f"[tpunb] A {name.replace('<locals>.', '')} from before the edit is still held, "
                "and keeps its old code. Make again what uses it.",
                file=sys.stderr,
            )


def _update(function: FunctionType, current: dict[str, list[CodeType]]) -> bool:
    """False if it goes on running code that the edit replaced."""
    old, name = function.__code__, _name_of(function)
    candidates = current[name]
    if not name.endswith(old.co_name) or not (candidates or "<" in name):
        return True  # a wrapper under its function's name, or a definition that is gone
    is_identified = len(candidates) == 1 and old.co_name != "<lambda>"
    if is_identified and _inputs(candidates[0]) == _inputs(old):
        function.__code__ = candidates[0]
    return _behaviour(function.__code__) in map(_behaviour, candidates)


def _name_of(function: FunctionType) -> str:
    return getattr(function.__code__, "co_qualname", function.__qualname__)  # new in Python 3.11


def _code_by_name(file: str) -> dict[str, list[CodeType]]:
    found = collections.defaultdict(list)
    for name, code in _nested(
        compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), ""
    ):
        found[name].append(code)
    return found


def _nested(outer: CodeType, prefix: str) -> Iterator[tuple[str, CodeType]]:
    for code in outer.co_consts:
        if isinstance(code, CodeType):
            yield (name := prefix + code.co_name), code
            is_function = (
                code.co_flags & inspect.CO_NEWLOCALS and code.co_name not in _COMPREHENSIONS
            )
            yield from _nested(code, name + (".<locals>." if is_function else "."))


def _inputs(code: CodeType) -> tuple[Any, ...]:
    """The function keeps its defaults and its cells, so these must still line up."""
    return inspect.getargs(code), code.co_freevars


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    """All but its place in the file."""
    constants = [_behaviour(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants, _inputs(code)
