"""Which shapes this machine's memory can emulate."""

from __future__ import annotations

from collections.abc import Iterable

from tpunb._util.units import format_bytes, plural
from tpunb.errors import ReservationError
from tpunb.hardware.shapes import Shape, shapes_of

# docs/performance.md has the measured use; these leave a little room for the user's arrays.
HEAD_BYTES = 1100 << 20
HOST_BYTES = 550 << 20
IDLE_HOST_BYTES = 150 << 20  # with no kernel


def check_fits(shapes: Iterable[Shape], room: int) -> None:
    """`room` is the memory that hosts may take."""
    shapes = list(shapes)
    hosts = sum(shape.hosts for shape in shapes)
    if hosts * HOST_BYTES <= room:
        return
    most_hosts = max(0, room) // HOST_BYTES
    fitting = [shape for shape in shapes_of(shapes[0].chip) if shape.hosts <= most_hosts]
    raise ReservationError(
        f"Emulating {plural(hosts, 'host')} takes about {format_bytes(hosts * HOST_BYTES)} of "
        f"memory, and this machine has {format_bytes(max(0, room))} to spare.",
        f"Up to {plural(most_hosts, 'host')} would fit: {', '.join(map(str, fitting[-3:]))}."
        if fitting
        else "Not even one host fits. Free some memory.",
        "For real chips, connect to a cluster with %tpu_connect.",
    )
