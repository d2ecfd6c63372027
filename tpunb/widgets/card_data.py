"""What a slice's card shows, as plain JSON. The widget and the Lab extension both send it."""

from __future__ import annotations

from typing import Any

from tpunb.client.slice import Slice
from tpunb.client.stages import TimedStage
from tpunb.errors import TpunbError


def card_data(held: Slice) -> dict[str, Any]:
    slices = f" --slices {held.slices}" if held.slices > 1 else ""
    card = {
        "line": f"%tpu_slice {held.shape}{slices}",
        "name": held.name,
        "shape": held.size,
        "cluster": held.cluster_name,
        "chips": held.shape.chips * held.slices,
        "hosts": len(held.hosts),
        "emulated": held.emulated,
        "caveat": held.caveat,
    }
    try:
        status = held.read_metrics(most_frames=0).status
    except TpunbError as error:
        state = "unreachable" if held.is_held() else "released"
        return {**card, "state": state, "problem": str(error).splitlines()[0]}
    return {
        **card,
        "state": status.state,
        "held_s": round(status.held_s),
        "idle_left_s": round(status.idle_left_s),
    }


def stages_data(stages: list[TimedStage]) -> list[dict[str, Any]]:
    return [{"name": s.name, "detail": s.detail, "seconds": int(s.seconds * 2) / 2} for s in stages]
