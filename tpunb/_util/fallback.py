"""A private name of JAX or Ray that has moved costs one feature, and one warning."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

_warned: set[str] = set()


def _print(warning: str) -> None:
    print(f"tpunb: {warning}", file=sys.stderr)


_sink: Callable[[str], None] = _print


def warn_through(sink: Callable[[str], None]) -> None:
    global _sink
    _sink = sink


@contextlib.contextmanager
def or_warn(loss: str) -> Iterator[None]:
    """Swallows the block's error, and says once what the user loses by it."""
    try:
        yield
    except Exception as error:
        if loss not in _warned:
            _warned.add(loss)
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            _sink(f"{loss} ({cause})")
