"""What a cell did, host by host."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from tpunb.hostsets import name_hosts
from tpunb.protocol import messages as m

MimeBundle = dict[str, Any]


@dataclass
class HostResult:
    stdout: str = ""
    stderr: str = ""
    displays: list[MimeBundle] = field(default_factory=list)
    value: str | None = None  # the last expression, as text
    error: m.Raised | None = None


@dataclass
class CellResult:
    hosts: dict[int, HostResult]
    overflow_path: str | None = None  # on the Ray head


class PerHost(dict[int, Any]):
    """A pulled value that differs between hosts."""

    def __repr__(self) -> str:
        return f"PerHost({super().__repr__()})"

    def __bool__(self) -> bool:
        raise TypeError(f"This value differs between {name_hosts(self)}. Index it by host.")


class Collector:
    """Keeps what the notebook would show: after `clear_output`, only what follows."""

    def __init__(self) -> None:
        self._pieces: list[m.Text | m.Display] = []
        self._updates: dict[tuple[str | None, int], m.Display] = {}
        self.overflow_path: str | None = None

    def add(self, pieces: list[m.Piece]) -> None:
        for piece in pieces:
            match piece:
                case m.Clear():
                    self._pieces.clear()
                    self._updates.clear()
                case m.Display(kind="update"):
                    self._updates.update({(piece.display_id, host): piece for host in piece.hosts})
                case m.Text() | m.Display():
                    self._pieces.append(piece)

    def result(self, finished: m.Finished) -> CellResult:
        self.overflow_path = finished.overflow_path
        hosts = {host: HostResult() for host in finished.hosts}
        texts: dict[tuple[int, str], list[str]] = {}
        for piece in self._pieces:
            for host in piece.hosts:
                if isinstance(piece, m.Text):
                    texts.setdefault((host, piece.stream), []).append(piece.text)
                    continue
                data = json.loads(self._updates.get((piece.display_id, host), piece).bundle)["data"]
                if piece.kind == "result":
                    hosts[host].value = data.get("text/plain")
                else:
                    hosts[host].displays.append(data)
        for (host, stream), parts in texts.items():
            setattr(hosts[host], stream, "".join(parts))
        for error in finished.errors:
            for host in error.hosts:
                hosts[host].error = error
        return CellResult(hosts, finished.overflow_path)
