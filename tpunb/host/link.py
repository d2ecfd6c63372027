"""The driver's own connection to an actor. A Ray call would cost more than a short cell does."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import secrets
from typing import Any, NamedTuple

import msgpack

from tpunb.host.calls import Caller, failure_of, pack

GONE = "Its Ray actor is gone."
_CONNECT_S = 10


class Invitation(NamedTuple):
    """It reaches the driver through Ray, and admits one connection."""

    address: str
    port: int
    password: bytes


class Link(Caller):
    """The driver's end."""

    @classmethod
    async def accept(cls, invitation: Invitation) -> Link:
        address, port, password = invitation
        connecting = asyncio.get_running_loop().create_connection(cls, address, port)
        transport, link = await asyncio.wait_for(connecting, _CONNECT_S)
        transport.write(password)
        return link

    def connection_lost(self, _error: Exception | None) -> None:
        self.close(GONE)


class LinkServer:
    """The actor's end. It answers each call with the coroutine method of that name."""

    def __init__(self, service: object) -> None:
        self._service = service
        self._password = secrets.token_bytes(32)
        self._calls: set[asyncio.Task[None]] = set()

    async def invite(self, address: str) -> Invitation:
        self._listener = await asyncio.start_server(self._serve, address, 0)
        return Invitation(address, self._listener.sockets[0].getsockname()[1], self._password)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            given = await reader.readexactly(len(self._password))
            if not (hmac.compare_digest(given, self._password) and self._listener.is_serving()):
                return
            self._listener.close()
            unpacker = msgpack.Unpacker(strict_map_key=False, max_buffer_size=0)
            while data := await reader.read(1 << 16):
                unpacker.feed(data)
                for call in unpacker:
                    task = asyncio.create_task(self._answer(writer, *call))
                    self._calls.add(task)
                    task.add_done_callback(self._calls.discard)

    async def _answer(
        self, writer: asyncio.StreamWriter, call_id: int | None, verb: str, arguments: list[Any]
    ) -> None:
        try:
            answer = pack([call_id, None, await getattr(self._service, verb)(*arguments)])
        except Exception as error:
            answer = pack([call_id, failure_of(error), None])
        if call_id is not None and not writer.is_closing():
            writer.write(answer)
