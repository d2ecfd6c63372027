"""Gives an edit to functions that a factory made earlier, such as a `make_step`'s `step`."""

from __future__ import annotations

import collections
import gc
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def update_closures(modules: Sequence[ModuleType]) -> list[str]:
    """Returns the full names of those that cannot take their new code."""
    sources = [module for module in modules if str(module.__file__).endswith(".py")]
    current = {id(vars(module)): _code_by_name(str(module.__file__)) for module in sources}
    left = set()
    gc.collect()  # nobody needs to hear of a function that nothing uses
    for function in gc.get_referrers(*map(vars, sources)):
        if not isinstance(function, FunctionType) or id(function.__globals__) not in current:
            continue
        old, scope = function.__code__, function.__globals__
        name = getattr(old, "co_qualname", function.__qualname__)  # new in Python 3.11
        is_local = "<locals>" in name and name.endswith(old.co_name)
        if not is_local or old.co_filename != scope["__file__"]:
            continue
        candidates = current[id(scope)][name]
        is_identified = len(candidates) == 1 and old.co_name != "<lambda>"
        if is_identified and _inputs(candidates[0]) == _inputs(old):
            function.__code__ = candidates[0]
        elif _behaviour(old) not in map(_behaviour, candidates):
            left.add(f"{scope['__name__']}.{name}")
    return sorted(left)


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
