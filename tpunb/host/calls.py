"""The calling end of a socket: the driver's to an actor, and an actor's to its kernel.

A call is `[id, verb, arguments]`, and its answer `[id, failure, value]`. One with no id gets none.
"""

from __future__ import annotations

import asyncio
import itertools
from typing import Any

import msgpack

from tpunb.errors import HostLostError, TpunbError, error_named


class Caller(asyncio.Protocol):
    """Calls leave in the order in which they are made, awaited or not."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(strict_map_key=False, max_buffer_size=0)
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._closed_because: str | None = None

    def tell(self, verb: str, *arguments: Any) -> None:
        self._send(None, verb, arguments)

    def ask(self, verb: str, *arguments: Any) -> asyncio.Future[Any]:
        answer = asyncio.get_running_loop().create_future()
        if self._closed_because:
            answer.set_exception(HostLostError(self._closed_because))
            return answer
        call_id = next(self._ids)
        self._send(call_id, verb, arguments)
        self._waiting[call_id] = answer
        answer.add_done_callback(lambda _: self._waiting.pop(call_id))
        return answer

    def close(self, because: str) -> None:
        """Every call, waiting or later, then raises HostLostError."""
        self._closed_because = self._closed_because or because
        self._transport.abort()
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(HostLostError(self._closed_because))

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for call_id, failure, value in self._unpacker:
            if (answer := self._waiting.get(call_id)) and not answer.done():
                if failure:
                    answer.set_exception(error_named(*failure))
                else:
                    answer.set_result(value)

    def _send(self, call_id: int | None, verb: str, arguments: tuple[Any, ...]) -> None:
        if not self._transport.is_closing():
            self._transport.write(pack([call_id, verb, arguments]))


def pack(message: list[Any]) -> bytes:
    return bytes(msgpack.packb(message, unicode_errors="backslashreplace"))


def failure_of(error: Exception) -> list[str]:
    if isinstance(error, TpunbError):
        return [type(error).__name__, str(error)]
    return [TpunbError.__name__, f"{type(error).__name__}: {error}"]
