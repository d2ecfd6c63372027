"""How Stop shows in a magic: at once, and never as a traceback."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from tpunb.errors import stopped
from tpunb.magics.display.destination import Destination
from tpunb.magics.display.live_text import LiveText


def without_traceback(magic: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(magic)
    def run(*arguments: Any, **options: Any) -> Any:
        try:
            return magic(*arguments, **options)
        except KeyboardInterrupt as interrupt:
            if hasattr(interrupt, "_render_traceback_"):
                raise
            raise stopped("Stopped.") from None

    return run


@contextlib.contextmanager
def acknowledging_stop(shell: InteractiveShell) -> Iterator[None]:
    """Undoing what was begun can take seconds, in which Stop would seem to be ignored."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    line = LiveText(Destination(shell).pin())
    # Not from the handler itself, which may have cut into another display.
    saying = threading.Thread(target=line.show, args=["Stopping…"], name="tpunb-stopping")

    def on_stop(*arguments: Any) -> None:
        if saying.ident is None:
            saying.start()
        usual(*arguments)

    signal.signal(signal.SIGINT, on_stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if saying.ident is not None:
            saying.join()
            line.show("")
