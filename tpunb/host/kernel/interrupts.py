"""Decides where a Stop may land: in the user's code, never half-way through tpunb's own work."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self._cell: int | None = None
        self._stop_asked_for: int | None = None
        self._in_user_code = 0
        self._held = 0
        self._pending = False
        self._main_thread = threading.get_ident()
        self.awaiting: asyncio.Future[Any] | None = None

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)

    def stop(self, cell: int) -> None:
        """From any thread. A cell that has yet to start is stopped when it does."""
        self._stop_asked_for = cell
        if self._cell == cell:
            os.killpg(0, signal.SIGINT)  # the whole group, as Jupyter does, to reach `!commands`

    @contextlib.contextmanager
    def cell(self, number: int) -> Iterator[None]:
        self._cell = number
        self._pending = self._stop_asked_for == number
        try:
            yield
        finally:
            self._cell, self._in_user_code, self.awaiting = None, 0, None

    def enter_user_code(self) -> None:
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

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        if self._cell is None:
            return
        if self.awaiting and asyncio.current_task() is not self.awaiting:
            # Raising here would land in the event loop, and end the kernel.
            self.awaiting.get_loop().call_soon_threadsafe(self.awaiting.cancel)
            return
        self._pending = True
        self._raise_if_pending()

    def _raise_if_pending(self) -> None:
        if self._pending and self._in_user_code and not self._held:
            self._pending = False
            raise KeyboardInterrupt
