"""What this machine remembers of each session that has a store. It holds no secret."""

from __future__ import annotations

from tpunb.client.reserving.local_records import LocalRecord, RecordFolder
from tpunb.protocol.saves import Limits, Save
from tpunb.store.query import SessionPlace


class SessionRecord(LocalRecord):
    """Its job and shape are those of its latest slice."""

    owner: str
    store: str
    store_id: str | None = None
    # The rest is known once that slice has gone.
    save: Save | None = None  # that it wakes from
    limits: Limits = Limits()  # that it wakes with
    unsaved: str = ""  # what its last slice could not keep
    problem: str | None = None  # why the store could not be asked
    released_at: float | None = None  # it does not wake, but has saves that can be loaded

    @property
    def place(self) -> SessionPlace:
        return SessionPlace(
            store=self.store, store_id=self.store_id, owner=self.owner, name=self.name
        )


_records = RecordFolder("sessions", SessionRecord)
find, all_records, of_notebook = _records.find, _records.all, _records.of_notebook
write, forget = _records.write, _records.forget


def unreleased() -> list[SessionRecord]:
    return [record for record in all_records() if not record.released_at]


def update(record: SessionRecord) -> None:
    """Leaves it alone if a newer slice has taken the session up."""
    if _records.is_current(record):
        write(record)
