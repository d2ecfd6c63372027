"""A save that stays in its hosts' memory, for another slice's hosts to read straight from there.

One class is an ArraySink and the other an ArraySource, so a copy is resharded just as a load is.
"""

from __future__ import annotations

import contextlib
import hmac
import pickle
import socket
import socketserver
import threading
from typing import Any, BinaryIO

import numpy as np

from tpunb._util.ports import family_of
from tpunb.errors import SaveError
from tpunb.protocol.arrays import Bounds, as_bytes, bounds_within, index_of, shape_of

_FORGOTTEN_S = 1800  # a notebook that died leaves its offer open
_SILENCE_S = 120


class OfferedFiles:
    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._parts: dict[str, dict[Bounds, np.ndarray]] = {}

    def write(self, key: str, data: bytes) -> None:
        self._files[key] = data

    def describe_array(self, key: str, metadata: dict[str, Any]) -> None:
        """The reader has its own description."""

    def open_array(self, key: str, metadata: dict[str, Any]) -> dict[Bounds, np.ndarray]:
        return self._parts.setdefault(key, {})

    def write_part(self, array: dict[Bounds, np.ndarray], index: Any, values: np.ndarray) -> None:
        array[tuple((part.start, part.stop) for part in index[:-1])] = values

    def serve(self, address: str, password: bytes) -> int:
        """Returns the port."""
        answer = self._answer

        class Reader(socketserver.StreamRequestHandler):
            timeout, disable_nagle_algorithm = _FORGOTTEN_S, True

            def handle(self) -> None:
                with contextlib.suppress(EOFError, OSError):
                    if hmac.compare_digest(self.rfile.read(len(password)), password):
                        while True:
                            self.wfile.write(answer(*pickle.load(self.rfile)))

        class Server(socketserver.ThreadingTCPServer):
            address_family = family_of(address)
            daemon_threads, request_queue_size = True, 1024

        self._server = Server((address, 0), Reader)
        self._expiry = threading.Timer(_FORGOTTEN_S, self.close)
        for thread in (threading.Thread(target=self._server.serve_forever), self._expiry):
            thread.daemon, thread.name = True, "tpunb-copy"
            thread.start()
        return int(self._server.server_address[1])

    def close(self) -> None:
        self._expiry.cancel()
        self._files, self._parts = {}, {}
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, key: str | None, box: Bounds | None, inner: Bounds | None) -> Any:
        if key is None:
            return pickle.dumps(
                (list(self._files), {k: list(own) for k, own in self._parts.items()})
            )
        if box is None or inner is None:
            return pickle.dumps(self._files[key])
        return as_bytes(self._parts[key][box][index_of(inner)])


class _Source:
    def __init__(self, address: tuple[str, int], password: bytes) -> None:
        self.socket = socket.create_connection(address, _SILENCE_S)
        self.socket.sendall(password)
        self.stream: BinaryIO = self.socket.makefile("rb")
        self._turn = threading.Lock()

    def ask(self, key: str | None, into: Any = None, box: Any = None, inner: Any = None) -> Any:
        try:
            with self._turn:
                self.socket.sendall(pickle.dumps((key, box, inner)))
                if into is None:
                    return pickle.load(self.stream)
                if self.stream.readinto(into) != len(into):  # type: ignore[attr-defined]
                    raise EOFError
        except (OSError, EOFError):
            raise SaveError("The slice that it comes from stopped answering.") from None


class PeerFiles:
    def __init__(self, addresses: list[tuple[str, int]], password: bytes) -> None:
        self._sources: list[_Source] = []
        self._files: dict[str, _Source] = {}
        self._parts: dict[str, dict[Bounds, _Source]] = {}
        for address in addresses:
            try:
                self._sources.append(source := _Source(address, password))
            except OSError as error:
                self.close()
                raise SaveError(
                    f"The other slice's host at {address[0]} cannot be reached: {error}.",
                    "A NetworkPolicy must let the workers reach one another.",
                ) from None
            files, parts = source.ask(None)
            self._files.update(dict.fromkeys(files, source))
            for key, boxes in parts.items():
                self._parts.setdefault(key, {}).update(dict.fromkeys(boxes, source))

    def read(self, key: str) -> bytes | None:
        return self._files[key].ask(key) if key in self._files else None

    def open_array(self, key: str, metadata: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        return key, metadata

    def read_part(self, array: tuple[str, dict[str, Any]], index: Any) -> np.ndarray:
        key, metadata = array
        whole = tuple((0, size) for size in metadata["shape"])
        wanted = whole if index is ... else tuple((part.start, part.stop) for part in index[:-1])
        values, filled = np.empty(shape_of(wanted), metadata["data_type"]), 0
        for box, source in self._parts.get(key, {}).items():
            common = tuple(
                (max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(box, wanted, strict=True)
            )
            if all(start < stop for start, stop in common):
                part = np.empty(shape_of(common), values.dtype)
                source.ask(key, as_bytes(part), box, bounds_within(common, box))
                values[index_of(bounds_within(common, wanted))] = part
                filled += part.size
        if filled != values.size:
            raise SaveError("Some of its parts are on no host.")
        return values

    def close(self) -> None:
        for source in self._sources:
            source.stream.close()
            source.socket.close()
