"""What a slice's card shows, as plain JSON. The widget and the Lab extension both send it."""

from __future__ import annotations

from typing import Any

from tpunb.client.notebook.overview import shown_state
from tpunb.client.remote import Remote
from tpunb.client.reserving.names import is_default, slice_line
from tpunb.client.slice import Slice, cost_of
from tpunb.client.stages import TimedStage
from tpunb.errors import TpunbError
from tpunb.hardware.prices import Cost, format_dollars, idle_share


def card_data(held: Remote) -> dict[str, Any]:
    card: dict[str, Any] = {"name": held.name, "shape": held.size, "cluster": held.cluster_name}
    if isinstance(held, Slice):
        line = slice_line(held.shape, held.slices, None if is_default(held.name) else held.name)
        card.update(line=line, chips=held.shape.chips * held.slices)
    try:
        status = held.status()
    except TpunbError as error:
        state = "unreachable" if held.is_held() else "released"
        if (ended := held.ending) and ended.save and not ended.is_released:
            card["shown_state"] = "hibernated"
        return {**card, "state": state, "problem": str(error).splitlines()[0]}
    return {
        **card,
        "hosts": len(held.hosts),
        "emulated": any(host.emulated for host in held.hosts),
        "gpu": next((host.gpu for host in held.hosts), ""),
        "caveat": held.caveat,
        "store": status.keeping.store,
        "is_expiring": status.is_expiring,
        "state": status.state,
        "shown_state": shown_state(status),
        "run": status.last_run
        and status.last_run.model_dump(include={"id", "outcome", "error", "alerts", "ending"}),
        "cost": cost_data(cost_of(held.shape, held.slices, status))
        if isinstance(held, Slice)
        else None,
        "limit_warning": status.spending.warning,
        "warning": status.warning,
        "held_s": round(status.held_s),
        "idle_left_s": round(status.idle_left_s),
    }


def cost_data(cost: Cost) -> list[list[str]]:
    """As terms and values."""
    facts = [["Chip-hours", f"{cost.chip_hours:,.2f}"]]
    if cost.dollars is not None:
        term = "A real one would cost" if cost.emulated else "Cost so far"
        facts.append([term, f"about {format_dollars(cost.dollars)}"])
    share = idle_share(cost)
    amount = "" if cost.dollars is None else f"{format_dollars(share * cost.dollars)}, "
    facts.append(["Of that, idle", f"{amount}{share:.0%}"])
    if cost.limits:
        facts.append(["Stops at", cost.limits])
    return facts


def stages_data(stages: list[TimedStage]) -> list[dict[str, Any]]:
    return [{"name": s.name, "detail": s.detail, "seconds": int(s.seconds * 2) / 2} for s in stages]
