"""What this machine remembers of each session that has a store. It holds no secret."""

from __future__ import annotations

from tpunb.client.reserving.local_records import LocalRecord, RecordFolder
from tpunb.protocol.saves import Save


class SessionRecord(LocalRecord):
    """Its job and shape are those of its latest slice."""

    owner: str
    store: str
    others: list[str] = []  # automatic saves that a release of that slice must leave
    # Once that slice has gone: what it wakes from, or why the store could not be asked.
    save: Save | None = None
    problem: str | None = None


_records = RecordFolder("sessions", SessionRecord)
find, all_records, of_notebook = _records.find, _records.all, _records.of_notebook
write, forget = _records.write, _records.forget


def update(record: SessionRecord) -> None:
    """Leaves it alone if a newer slice has taken the session up."""
    if _records.is_current(record):
        write(record)
