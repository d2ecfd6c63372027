"""What a slice's card shows, as plain JSON. The widget and the Lab extension both send it."""

from __future__ import annotations

from typing import Any

from tpunb.client.remote import Remote
from tpunb.client.reserving.names import is_default, slice_line
from tpunb.client.slice import Slice
from tpunb.client.stages import TimedStage
from tpunb.errors import TpunbError


def card_data(held: Remote) -> dict[str, Any]:
    card: dict[str, Any] = {"name": held.name, "shape": held.size, "cluster": held.cluster_name}
    if isinstance(held, Slice):
        line = slice_line(held.shape, held.slices, None if is_default(held.name) else held.name)
        card.update(line=line, chips=held.shape.chips * held.slices)
    try:
        status = held.status()
    except TpunbError as error:
        state = "unreachable" if held.is_held() else "released"
        return {**card, "state": state, "problem": str(error).splitlines()[0]}
    return {
        **card,
        "hosts": len(held.hosts),
        "emulated": any(host.emulated for host in held.hosts),
        "caveat": held.caveat,
        "store": status.keeping and status.keeping.store,
        "is_expiring": status.is_expiring,
        "state": status.state,
        "held_s": round(status.held_s),
        "idle_left_s": round(status.idle_left_s),
    }


def stages_data(stages: list[TimedStage]) -> list[dict[str, Any]]:
    return [{"name": s.name, "detail": s.detail, "seconds": int(s.seconds * 2) / 2} for s in stages]
