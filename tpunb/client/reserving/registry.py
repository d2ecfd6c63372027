"""The user's held slices and their secrets."""

from __future__ import annotations

from filelock import BaseFileLock, FileLock
from pydantic import Field

from tpunb.client.reserving.local_records import LocalRecord, RecordFolder


class SliceRecord(LocalRecord):
    secret: str = Field(repr=False)
    is_added: bool = False  # with --add, so it is not its notebook's default
    # Other notebooks whose default it is: each one's path, and when it had that path.
    guests: dict[str, float] = Field(default_factory=dict)
    driver_url: str | None = None  # unless that is a tunnel, which ends with its process
    serve_port: int = 8000  # of a driver's latest deployment


_records = RecordFolder("slices", SliceRecord)
find, all_records, of_notebook = _records.find, _records.all, _records.of_notebook
save, forget = _records.write, _records.forget


def update(record: SliceRecord) -> None:
    """Leaves a newer slice of the same name alone, and one that was taken over."""
    if (saved := find(record.target, record.name)) and saved.secret == record.secret:
        save(record)


def name_lock(target: str, name: str) -> BaseFileLock:
    """Held from looking a name up until its job exists, so that one name gets one job."""
    return FileLock(_records.path(target, name).with_suffix(".lock"), mode=0o600)
