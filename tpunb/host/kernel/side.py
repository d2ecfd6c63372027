"""The kernel's side thread. It has its own socket, so it answers while a cell runs or hangs."""

from __future__ import annotations

import os
import socket
import threading
import time
from typing import Any

import msgpack

from tpunb.host.calls import failure_of, pack

_SWEEPER_S = 5


class SideChannel:
    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._unpacker = msgpack.Unpacker(strict_map_key=False)
        self._send_lock = threading.Lock()

    def receive(self) -> list[Any]:
        while (call := next(self._unpacker, None)) is None:
            data = self._socket.recv(1 << 16)
            if not data:
                # The actor is gone. Its sweeper needs this process alive to find its children.
                time.sleep(_SWEEPER_S)
                os._exit(1)
            self._unpacker.feed(data)
        return list(call)

    def answer(self, call_id: int, value: Any) -> None:
        self._send([call_id, None, value])

    def fail(self, call_id: int, error: Exception) -> None:
        self._send([call_id, failure_of(error), None])

    def serve(self, *services: object) -> None:
        """Answer each call with the method of that name."""

        def method(verb: str) -> Any:
            return next(getattr(service, verb) for service in services if hasattr(service, verb))

        def handle(call_id: int, verb: str, arguments: list[Any]) -> None:
            try:
                self.answer(call_id, method(verb)(*arguments))
            except Exception as error:
                self.fail(call_id, error)

        def listen() -> None:
            while True:
                call_id, verb, arguments = self.receive()
                if call_id is None:  # wants no answer, and returns at once
                    method(verb)(*arguments)
                else:  # on its own thread, so that a slow call never delays a Stop
                    call = (call_id, verb, arguments)
                    threading.Thread(target=handle, args=call, daemon=True).start()

        threading.Thread(target=listen, name="tpunb-side", daemon=True).start()

    def _send(self, message: list[Any]) -> None:
        data = pack(message)
        with self._send_lock:
            self._socket.sendall(data)
