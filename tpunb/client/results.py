"""What a cell did, host by host."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from tpunb._util.hostsets import name_hosts
from tpunb.protocol import messages as m

MimeBundle = dict[str, Any]


@dataclass
class HostResult:
    """What a cell did on one host.

    Attributes:
        stdout: What it printed.
        stderr: What it wrote to standard error.
        displays: What it displayed, each as a dict by MIME type.
        value: Its last expression as text, or None.
        error: What it raised, with `name`, `message` and `traceback`, or None.
        stop_point: Where a Stop or a timeout made it leave a loop, or None.

    Example:
        tpu_slice.run("1 + 1").hosts[0].value  # "2"
    """

    stdout: str = ""
    stderr: str = ""
    displays: list[MimeBundle] = field(default_factory=list)
    value: str | None = None  # the last expression, as text
    error: m.Raised | None = None
    stop_point: str | None = None  # where a Stop made it leave a loop


@dataclass
class CellResult:
    """What a cell did. `Slice.run` returns one, and a `CellError` has one as its `result`.

    Attributes:
        hosts: A `HostResult` for each host that ran it, by `jax.process_index()`.
        overflow_path: The file on the Ray head with output past the limit, or None.
            `Slice.save_overflow` copies it here.

    Example:
        for index, host in tpu_slice.run("!hostname").hosts.items():
            print(index, host.stdout)
    """

    hosts: dict[int, HostResult]
    overflow_path: str | None = None  # on the Ray head


class PerHost(dict[int, Any]):
    """A pulled value that differs between hosts, or that only some have, as a dict by host.

    Testing its truth raises TypeError. `Slice.scatter` gives each host its own value back.

    Example:
        tpu_slice.run("import jax; me = jax.process_index()")
        tpu_slice.pull("me")  # PerHost({0: 0, 1: 1, 2: 2, 3: 3})
    """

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
        for point, stopped in finished.stop_points.items():
            for host in stopped:
                hosts[host].stop_point = point
        return CellResult(hosts, finished.overflow_path)
