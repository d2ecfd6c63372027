"""Finds the slice that this notebook reserved before a restart of its kernel, or a rename."""

from __future__ import annotations

import sys

from tpunb import settings
from tpunb.client.cluster import connect
from tpunb.client.notebook.current import in_use
from tpunb.client.reserving import registry
from tpunb.client.reserving.local_records import LocalRecord
from tpunb.client.reserving.names import records_of_this_notebook, slice_line
from tpunb.client.reserving.registry import SliceRecord
from tpunb.client.saves import records
from tpunb.client.slice import Slice
from tpunb.errors import ReservationError

_MOST_LISTED = 5


def own_slices(target: str | None, are_added: bool = False) -> list[SliceRecord]:
    """On that cluster, or on any. The latest is first."""
    own = [r for r in records_of_this_notebook() if isinstance(r, SliceRecord) and r.shape]
    own = [
        record for record in own if target in (None, record.target) and record.is_added == are_added
    ]
    return sorted(own, key=lambda record: -record.notebook_since)


def reattach() -> Slice | None:
    if in_use.failed_connect:
        return None
    for record in own_slices(in_use.cluster.name if in_use.cluster else None):
        cluster = in_use.cluster or connect(record.target)
        if isinstance(held := cluster.attach(record.name), Slice):
            in_use.cluster, in_use.slice, in_use.found_again = cluster, held, held
            text = f"tpunb: Reattached to {held.name}, a {held.size} on {cluster.name}."
            print(text, file=sys.stderr, flush=True)
            return held
    return None


def no_slice_error() -> ReservationError:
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
