"""Finds the slice that this notebook reserved before a restart of its kernel, or a rename."""

from __future__ import annotations

import contextlib
import sys
import time

from tpunb import settings
from tpunb.client.cluster import Cluster, connect
from tpunb.client.notebook.current import in_use, reserving
from tpunb.client.reserving import registry
from tpunb.client.reserving.local_records import LocalRecord
from tpunb.client.reserving.names import records_of_this_notebook, slice_line
from tpunb.client.reserving.registry import SliceRecord
from tpunb.client.saves import records
from tpunb.client.slice import Slice
from tpunb.errors import ReservationError, TpunbError

_MOST_LISTED = 5
_WAKE_BEGINS_S = 10  # after a slice is ready
_POLL_S = 0.2


def own_slices(target: str | None, are_added: bool = False) -> list[SliceRecord]:
    """On that cluster, or on any. The latest is first."""
    own = [r for r in records_of_this_notebook() if isinstance(r, SliceRecord) and r.shape]
    own = [
        record for record in own if target in (None, record.target) and record.is_added == are_added
    ]
    return sorted(own, key=lambda record: -record.notebook_since)


def default_slice() -> Slice | None:
    """What the notebook's name stands for now. The sidebar or a terminal may have woken it."""
    if not reserving.acquire(blocking=False):
        _say("Waiting for the slice that is being reserved.")
        reserving.acquire()
    reserving.release()
    if not ((known := in_use.slice) and in_use.cluster):
        return known or _reattach()
    record = registry.find(known.cluster_name, known.name)
    is_replaced = record and record.job_id != known.job_id
    if is_replaced and isinstance(held := in_use.cluster.attach(known.name), Slice):
        _await_wake(held)
        _take_up(in_use.cluster, held)
    return in_use.slice


def _reattach() -> Slice | None:
    if in_use.failed_connect:
        return None
    for record in own_slices(in_use.cluster.name if in_use.cluster else None):
        cluster = in_use.cluster or connect(record.target)
        if isinstance(held := cluster.attach(record.name), Slice):
            with contextlib.suppress(TpunbError):  # the magic that asked will say what is wrong
                if held.status().state == "reserving":
                    _await_wake(held)
            _take_up(cluster, held)
            return held
    return None


def _await_wake(held: Slice) -> None:
    """A cell that ran between its start and its wake would leave it empty."""
    if held.status().state == "reserving":
        _say(f"Waiting for {held.name}, which is being reserved.")
    while held.status().state == "reserving":
        time.sleep(_POLL_S)
    deadline = time.monotonic() + _WAKE_BEGINS_S
    while time.monotonic() < deadline:
        keeping = held.status().keeping
        if keeping.store and not keeping.asleep:
            return
        time.sleep(_POLL_S)


def _take_up(cluster: Cluster, held: Slice) -> None:
    in_use.cluster = cluster
    in_use.slice = in_use.found_again = held
    _say(f"Reattached to {held.name}, a {held.size} on {cluster.name}.")


def _say(text: str) -> None:
    print(f"tpunb: {text}", file=sys.stderr, flush=True)


def describe_others() -> str:
    """The slices that this notebook holds beside its default, if there are any."""
    cluster = in_use.cluster
    added = own_slices(cluster.name, are_added=True) if cluster else []
    if not (names := [r.name for r in added if cluster and cluster.attach(r.name)]):
        return ""
    return f"This notebook still holds {', '.join(names)}."


def no_slice_error() -> ReservationError:
    if held := describe_others():
        return ReservationError(f"No slice is the default. {held}", "Choose one with %tpu_use.")
    if own := [record for record in records_of_this_notebook() if _can_return(record)]:
        is_kept = any(not isinstance(record, SliceRecord) for record in own)
        what = "Reserve it again, and wake what it saved," if is_kept else "Reserve it again"
        return ReservationError(
            "This notebook holds no slice now.", f"{what} with:", _lines(own[0])
        )
    others = [_lines(record) for record in registry.all_records() if record.shape]
    return ReservationError(
        "This notebook holds no slice.",
        "Reserve one with a line like: %tpu_slice 4x4 v6e",
        *["Or attach to one that you reserved elsewhere:"] * bool(others),
        *others[:_MOST_LISTED],
    )


def _can_return(record: LocalRecord) -> bool:
    return bool(record.shape) and not getattr(record, "released_at", None)


def _lines(record: LocalRecord) -> str:
    chosen = in_use.cluster.name if in_use.cluster else settings.default_target()
    first = f"  %tpu_connect {record.target}\n" * (record.target != chosen)
    session = records.find(record.target, record.name)
    env_names = session.save.env_names if session and session.save else ()
    return f"{first}  {slice_line(record.shape, record.slices, record.name, env_names)}"
