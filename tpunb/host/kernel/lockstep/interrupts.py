"""Decides where a Stop may land: in the user's code, never half-way through tpunb's own work."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from tpunb.host.kernel.lockstep.stop_points import StopPoint, StopPoints

_RETRY_S = 0.01


class Interrupts:
    def __init__(self) -> None:
        self._cell: int | None = None
        self._stop_asked_for: int | None = None
        self._in_user_code = 0
        self._held = 0
        self._pending = False
        self._main_thread = threading.get_ident()
        self._report_unraisable, sys.unraisablehook = sys.unraisablehook, self._on_unraisable
        self.awaiting: asyncio.Future[Any] | None = None
        self.stop_points = StopPoints(self._on_boundary)
        self.stopped_at: StopPoint | None = None
        # A Stop that lands under such code waits for the statement's end.
        self.is_fragile: Callable[[CodeType], bool] = lambda _: False

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

    def stop(self, cell: int) -> None:
        """From any thread. A cell that has yet to start is stopped when it does."""
        self._stop_asked_for = cell
        if self._cell == cell:
            os.killpg(0, signal.SIGINT)  # the whole group, as Jupyter does, to reach `!commands`

    @contextlib.contextmanager
    def cell(self, number: int) -> Iterator[None]:
        self._cell, self.stopped_at = number, None
        self._pending = self._stop_asked_for == number
        try:
            yield
        finally:
            self.stop_points.disarm()
            self._cell, self._in_user_code, self.awaiting = None, 0, None

    @property
    def is_pending(self) -> bool:
        """Whether a Stop came while no code of the user's was running."""
        return self._pending

    def enter_user_code(self) -> None:
        if self.stop_points.armed and not self._in_user_code:  # between the cell's statements
            if self.stop_points.pause:
                self.stop_points.disarm()
            else:
                self._pending, self.stopped_at = True, StopPoint("", 0)
        self._in_user_code += 1
        self._raise_if_pending()

    def leave_user_code(self) -> None:
        self._in_user_code -= 1

    def __enter__(self) -> None:
        """`with interrupts:` holds a Stop back until the block ends."""
        if threading.get_ident() == self._main_thread:
            self._held += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() == self._main_thread:
            self._held -= 1
            self._raise_if_pending()

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        if self._cell is None:
            return
        if self.awaiting and asyncio.current_task() is not self.awaiting:
            # Raising here would land in the event loop, and end the kernel.
            self.awaiting.get_loop().call_soon_threadsafe(self.awaiting.cancel)
            return
        if frame and self._is_under_fragile_code(frame) and self._in_user_code:
            self.stop_points.stop_after_statement(frame)
            return
        self._pending = True
        self._raise_if_pending()

    def _is_under_fragile_code(self, frame: FrameType | None) -> bool:
        # Raising there would leave a launch uncounted, and lose outputs whose inputs were donated.
        while frame and not self.is_fragile(frame.f_code):
            frame = frame.f_back
        return frame is not None

    def _on_boundary(self, point: StopPoint) -> None:
        self.stopped_at = point

    def _on_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt and self._cell is not None:
            # Python drops what a garbage collection callback or a __del__ raises. Ask again.
            threading.Timer(_RETRY_S, self._signal_again, [self._cell]).start()
        else:
            self._report_unraisable(unraisable)

    def _signal_again(self, cell: int) -> None:
        if self._cell == cell:
            signal.pthread_kill(self._main_thread, signal.SIGINT)

    def _raise_if_pending(self) -> None:
        if self._pending and self._in_user_code and not self._held:
            self._pending = False
            self.stop_points.disarm()
            raise KeyboardInterrupt
