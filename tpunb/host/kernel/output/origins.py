"""Whose output a thread writes: which cell's, and which Output widget's if it is inside one."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple


class Origin(NamedTuple):
    cell: int = 0
    widgets: tuple[Any, ...] = ()  # innermost last


UNKNOWN = Origin()
origin = contextvars.ContextVar("origin", default=UNKNOWN)


def pass_on_to_threads() -> None:
    """A pool's thread outlives the cell that started it, so each task brings its own origin."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_with_origin(thread: Any) -> None:
        work = _with_origin(thread.run)

        def run() -> None:
            del thread.run  # a cycle, which would keep the thread's arrays
            work()

        thread.run = run
        start(thread)

    def submit_with_origin(pool: Any, work: Any, /, *arguments: Any, **options: Any) -> Any:
        return submit(pool, _with_origin(work), *arguments, **options)

    threading.Thread.start = start_with_origin  # type: ignore[assignment, method-assign]
    ThreadPoolExecutor.submit = submit_with_origin  # type: ignore[method-assign]


def _with_origin(work: Callable[..., Any]) -> Callable[..., Any]:
    inherited = origin.get()

    def run(*arguments: Any, **options: Any) -> Any:
        origin.set(inherited)
        return work(*arguments, **options)

    return run
