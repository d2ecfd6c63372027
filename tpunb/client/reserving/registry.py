"""The user's held slices and their secrets: one file each, readable by the user alone."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, Field

from tpunb import settings


class SliceRecord(BaseModel):
    format: Literal[1] = 1
    target: str
    name: str
    job_id: str
    secret: str = Field(repr=False)
    shape: str
    slices: int
    notebook: str | None = None
    synced: dict[Path, Path] = {}  # each synced path, with the folder that it was synced from
    serve_port: int = 8000  # of a driver's latest deployment


def find(target: str, name: str) -> SliceRecord | None:
    return _read(_path(target, name))


def all_records() -> list[SliceRecord]:
    records = filter(None, map(_read, _folder().glob("*.json")))
    return sorted(records, key=lambda record: (record.target, record.name))


def save(record: SliceRecord) -> None:
    write_privately(_path(record.target, record.name), record)


def write_privately(path: Path, record: BaseModel) -> None:
    # A temporary file is made with mode 0600, and the rename is atomic.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
        file.write(record.model_dump_json())
    Path(file.name).replace(path)


def key_of(target: str, name: str) -> str:
    return hashlib.sha256(f"{target} {name}".encode()).hexdigest()[:24]


def update(record: SliceRecord) -> None:
    """Leaves a newer slice of the same name alone, and one that was taken over."""
    if (saved := find(record.target, record.name)) and saved.secret == record.secret:
        save(record)


def forget(record: SliceRecord) -> None:
    """Leaves a newer slice of the same name alone."""
    if (saved := find(record.target, record.name)) and saved.job_id == record.job_id:
        _path(record.target, record.name).unlink(missing_ok=True)


def name_lock(target: str, name: str) -> BaseFileLock:
    """Held from looking a name up until its job exists, so that one name gets one job."""
    return FileLock(_path(target, name).with_suffix(".lock"), mode=0o600)


def _read(path: Path) -> SliceRecord | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return SliceRecord.model_validate_json(path.read_bytes())
    return None


def _path(target: str, name: str) -> Path:
    return _folder() / f"{key_of(target, name)}.json"


def _folder() -> Path:
    folder = settings.state_dir() / "slices"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
