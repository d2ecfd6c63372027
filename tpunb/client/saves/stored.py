"""Sessions that have no slice: finding them, and listing or deleting their saves."""

from __future__ import annotations

import sys
import time

from tpunb import settings
from tpunb.client.head_jobs import ask_head
from tpunb.client.reserving import job
from tpunb.client.saves import records
from tpunb.client.saves.records import SessionRecord
from tpunb.clusters.target import Target
from tpunb.errors import TpunbError
from tpunb.protocol import messages as m
from tpunb.protocol.reports import describe_unsaved
from tpunb.protocol.saves import Limits, Listing, Save, losses_of
from tpunb.store import retention
from tpunb.store.query import Query, SessionPlace

_ENDING_SAVES = ("hibernate", "idle", "limit", "sigterm")


def hibernated(target: Target) -> list[SessionRecord]:
    """The store is asked once for each, after its slice has gone."""
    for record in records.all_records():
        if record.released_at and time.time() > record.released_at + retention.GRACE_S:
            records.forget(record)
    if not (mine := [record for record in records.unreleased() if record.target == target.name]):
        return []
    live = {found.name for found in job.live_on(target)}
    ended = [record for record in mine if record.name not in live]
    for record in ended:
        if not (record.save or record.problem):
            try:
                note_saves(record, ask_head(target, Query(**dict(record.place))))
            except TpunbError as error:
                record.problem = str(error).splitlines()[0]
                records.update(record)
    return [record for record in ended if record.save or record.problem]


def place_of(target: Target, name: str, keep: m.Keep) -> SessionPlace:
    """`keep` has the store that the user named, and the default."""
    record = records.find(target.name, name)
    if record and keep.store in (None, record.store):
        return record.place
    return SessionPlace(store=keep.store or keep.default_store, owner=settings.owner(), name=name)


def list_saves(
    target: Target, name: str, keep: m.Keep, delete: list[str], is_held: bool
) -> list[Save]:
    place, record = place_of(target, name, keep), records.find(target.name, name)
    found = ask_head(target, Query(**dict(place), delete=delete))
    if record and record.place == place and not is_held:
        note_saves(record, found)
    return found.saves


def release(target: Target, record: SessionRecord, job_ids: list[str]) -> None:
    """For slices whose drivers could not tell the store that they were released."""
    try:
        note_saves(record, ask_head(target, Query(**dict(record.place), released=job_ids)))
    except TpunbError as error:
        print(
            f"tpunb: The automatic saves of {record.name} stay in its store. {error}",
            file=sys.stderr,
        )


def note_ending(record: SessionRecord, ended: m.Ended, limits: Limits) -> None:
    """With no save of its own, another line's may still wake, so the store must be asked."""
    if ended.save and ended.is_saved:
        record.save = ended.save
        record.limits = limits
        record.unsaved = ended.unsaved
    elif ended.is_released and not ended.has_other_line:
        record.released_at = time.time()
    (records.forget if record.released_at and not ended.save else records.update)(record)


def note_saves(record: SessionRecord, found: m.Saves) -> None:
    wake = retention.to_wake_from(Listing(saves=found.saves, bookmarks=found.bookmarks))
    record.problem = None
    record.save = wake.save if wake else None
    record.limits = wake.bookmark.limits if wake and wake.bookmark else Limits()
    record.unsaved = _unsaved_in(wake) if wake else ""
    record.released_at = None if wake else record.released_at or time.time()
    (records.update if found.saves else records.forget)(record)


def _unsaved_in(wake: retention.Wake) -> str:
    """A slice whose store failed could not write that down either, so its bookmark says held."""
    save, bookmark = wake.save, wake.bookmark
    if bookmark and bookmark.state == "hibernated":
        problem = bookmark.problem
    elif save.why in _ENDING_SAVES and (not bookmark or bookmark.writer == save.writer):
        problem = ""
    else:
        problem = "its slice went before a last save was whole"
    return describe_unsaved(None, problem, losses_of(save))
