"""What this machine remembers of each session that has a store. It holds no secret."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tpunb import settings
from tpunb.client.reserving.registry import key_of, write_privately
from tpunb.protocol.saves import Save


class SessionRecord(BaseModel):
    format: Literal[1] = 1
    target: str
    name: str
    owner: str
    store: str
    job_id: str  # of its latest slice
    shape: str
    slices: int
    notebook: str | None = None
    synced: dict[Path, Path] = {}
    others: list[str] = []  # automatic saves that a release of that slice must leave
    # Once that slice has gone: what it wakes from, or why the store could not be asked.
    save: Save | None = None
    problem: str | None = None

    @property
    def key(self) -> str:
        return key_of(self.target, self.name)


def find(target: str, name: str) -> SessionRecord | None:
    return _read(_path(key_of(target, name)))


def all_records() -> list[SessionRecord]:
    records = filter(None, map(_read, _path("any").parent.glob("*.json")))
    return sorted(records, key=lambda record: (record.target, record.name))


def write(record: SessionRecord) -> None:
    write_privately(_path(record.key), record)


def update(record: SessionRecord) -> None:
    """Leaves it alone if a newer slice has taken the session up."""
    if _is_current(record):
        write(record)


def forget(record: SessionRecord) -> None:
    if _is_current(record):
        _path(record.key).unlink(missing_ok=True)


def _is_current(record: SessionRecord) -> bool:
    return bool((saved := find(record.target, record.name)) and saved.job_id == record.job_id)


def _read(path: Path) -> SessionRecord | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return SessionRecord.model_validate_json(path.read_bytes())
    return None


def _path(key: str) -> Path:
    folder = settings.state_dir() / "sessions"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder / f"{key}.json"
