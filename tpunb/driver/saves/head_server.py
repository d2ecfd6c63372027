"""Lets the hosts read and write the store on the head's disk."""

from __future__ import annotations

import errno
import hmac
import json
import secrets
import shutil
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from tpunb._util.ports import family_of
from tpunb._util.units import format_bytes
from tpunb.protocol import join_address
from tpunb.store import head_disk
from tpunb.store.disk import DiskFiles, write_whole

_BLOCK_BYTES = 1 << 20
_POLL_S = 0.1  # which is how long closing takes
_SPARE_SHARE = 0.15  # the kubelet evicts pods from a node that has less of its disk free


class HeadServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, address: str) -> None:
        head_disk.root().mkdir(mode=0o700, exist_ok=True)
        self.files = DiskFiles(head_disk.root())
        self.password = secrets.token_urlsafe(32)
        disk = shutil.disk_usage(self.files.folder)
        self._spare_bytes = min(_SPARE_SHARE * disk.total, disk.free / 2)
        self.address_family = family_of(address)
        super().__init__((address, 0), _Request)
        port = self.server_address[1]
        self.url = f"{head_disk.SERVED}{self.password}@{join_address(address, port)}"
        threading.Thread(
            target=self.serve_forever, args=[_POLL_S], name="tpunb-head-store", daemon=True
        ).start()

    def server_bind(self) -> None:
        """Without HTTPServer's look-up of this machine's name."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def room(self) -> float:
        return max(0, shutil.disk_usage(self.files.folder).free - self._spare_bytes)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    """A path that ends with a slash is a folder's."""

    server: HeadServer
    timeout = 120

    def log_message(self, *_: Any) -> None:
        """The job's log is for the client to read."""

    def answer(self) -> None:
        path = unquote(self.path).lstrip("/")
        given = self.headers.get("Authorization", "").encode()
        is_admitted = hmac.compare_digest(given, f"Bearer {self.server.password}".encode())
        if not is_admitted or ".." in PurePosixPath(path).parts:
            return self._reply(HTTPStatus.FORBIDDEN, b"The request was refused.")
        try:
            data = self._carry_out(path)
        except OSError as error:
            return self._reply(HTTPStatus.INSUFFICIENT_STORAGE, str(error.strerror).encode())
        self._reply(HTTPStatus.NOT_FOUND if data is None else HTTPStatus.OK, data or b"")

    do_GET = do_PUT = do_DELETE = answer

    def _carry_out(self, path: str) -> bytes | None:
        files, is_folder = self.server.files, path.endswith("/")
        if self.command == "GET":
            return json.dumps(files.names_in(path)).encode() if is_folder else files.read(path)
        if self.command == "PUT":
            self._put(path, int(self.headers["Content-Length"]))
        elif is_folder:
            files.delete_folder(path)
        else:
            files.write(path, None)
        return b""

    def _put(self, path: str, size: int) -> None:
        if size > _BLOCK_BYTES and size > (room := self.server.room()):
            for _ in self._body(size):  # or the host would see only a broken connection
                pass
            raise OSError(errno.ENOSPC, f"It has room for only {format_bytes(room)} more.")
        write_whole(self.server.files.folder / path, self._body(size))

    def _body(self, left: int) -> Iterator[bytes]:
        while left:
            if not (block := self.rfile.read(min(left, _BLOCK_BYTES))):
                raise OSError(errno.EIO, "The file was cut short.")
            left -= len(block)
            yield block

    def _reply(self, status: HTTPStatus, data: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
