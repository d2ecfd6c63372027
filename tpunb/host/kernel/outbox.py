"""The kernel's one ordered channel to its actor: text, displays, progress and a cell's end.

Jupyter's IOPub socket drops messages under load and loses the last ones in a crash. This is a
plain socket: a write either reaches the actor or waits for it.
"""

from __future__ import annotations

import fcntl
import io
import os
import socket
import termios
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgpack

from tpunb.host.kernel.interrupts import Interrupts

# Text goes out write by write, so that a crash loses none, until it floods; then in batches.
_WINDOW_S = 0.05
_UNBATCHED_WRITES = 200
_BATCH_CHARS = 1 << 16
_NOTHING_UNREAD = bytes(4)


class Outbox:
    def __init__(self, fd: int, interrupts: Interrupts) -> None:
        self._socket = socket.socket(fileno=fd)
        self._interrupts = interrupts
        self._pipes = (os.dup(1), os.dup(2))
        self._lock = threading.RLock()
        self._batch: deque[tuple[str, str]] = deque()
        self._batch_chars = 0
        self._window_end = 0.0
        self._window_writes = 0
        self._flooding = False
        self._flood_began = threading.Event()
        self.forked = False
        self.capture: Callable[[tuple[Any, ...]], None] | None = None  # an Output widget's
        os.register_at_fork(after_in_child=lambda: setattr(self, "forked", True))
        threading.Thread(target=self._flush_batches, name="tpunb-outbox", daemon=True).start()

    def send(self, *event: Any) -> None:
        if not self.forked:
            with self._interrupts, self._lock:
                self.flush()
                self._transmit(event)

    def send_past_capture(self, *event: Any) -> None:
        """Without flushing either, since capturing itself sends these."""
        if not self.forked:
            with self._interrupts, self._lock:
                self._transmit(event)

    def write(self, stream: str, text: str) -> None:
        self._batch.append((stream, text))
        self._batch_chars += len(text)
        if self._flooding and self._batch_chars < _BATCH_CHARS:
            return
        self.flush()
        if (now := time.monotonic()) > self._window_end:
            self._window_end, self._window_writes = now + _WINDOW_S, 0
        self._window_writes += 1
        if self._window_writes > _UNBATCHED_WRITES:
            with self._interrupts:
                self._flooding = True
                self._flood_began.set()

    def flush(self) -> None:
        with self._interrupts, self._lock:
            self._batch_chars = 0
            batch = [self._batch.popleft() for _ in range(len(self._batch))]
            for stream, writes in groupby(batch, itemgetter(0)):
                text = "".join(map(itemgetter(1), writes))
                for start in range(0, len(text), _BATCH_CHARS):
                    self._transmit(("text", stream, text[start : start + _BATCH_CHARS]))

    def _transmit(self, event: tuple[Any, ...]) -> None:
        if self.capture and event[0] in ("text", "display", "clear"):
            self.capture(event)
            return
        # What C code or a child wrote earlier must reach the actor first.
        deadline = time.monotonic() + _WINDOW_S
        while self._pipes_hold_output() and time.monotonic() < deadline:
            time.sleep(0.001)
        self._socket.sendall(msgpack.packb(event, unicode_errors="backslashreplace"))

    def _pipes_hold_output(self) -> bool:
        return any(
            fcntl.ioctl(fd, termios.FIONREAD, _NOTHING_UNREAD) != _NOTHING_UNREAD
            for fd in self._pipes
        )

    def _flush_batches(self) -> None:
        while self._flood_began.wait():
            time.sleep(_WINDOW_S)
            self._flood_began.clear()
            self._flooding = False  # before the flush, so that no write is left behind
            self.flush()


class OutboxStream(io.TextIOBase):
    """Stands in for sys.stdout or sys.stderr."""

    encoding = "utf-8"

    def __init__(self, outbox: Outbox, name: str, fd: int) -> None:
        self._outbox, self._name, self._fd = outbox, name, fd
        self.buffer = io.FileIO(fd, "w", closefd=False)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self._outbox.forked:  # the socket and its lock belong to the parent
            self.buffer.write(text.encode(errors="backslashreplace"))
        elif text:
            self._outbox.write(self._name, text)
        return len(text)

    def flush(self) -> None:
        if not self._outbox.forked:
            self._outbox.flush()

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stays open: a cell that closes it must not silence the next."""
