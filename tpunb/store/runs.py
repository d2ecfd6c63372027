"""Records of runs and their series, in a folder on one machine or in a store."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote

from tpunb.protocol.runs import RunRecord, file_stem
from tpunb.store.files import Files

KEPT_RUNS = 500
_FOLDER = ".runs"  # no session's name starts with a dot


def head_folder(owner: str) -> str:
    return f"{tempfile.gettempdir()}/tpunb-runs/{quote(owner, safe='@')}"


def files_of(record: RunRecord, series: bytes | None) -> dict[str, bytes]:
    """The record is last, so that it never promises more points than there are."""
    stem = file_stem(record)
    own = {f"{stem}.series": series} if series else {}
    return {**own, f"{stem}.json": record.model_dump_json().encode()}


class _Disk:
    """As Files, for a head that has no TensorStore."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / key).read_bytes()
        return None

    def write(self, key: str, data: bytes | None) -> None:
        path = self._folder / key
        if data is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(f"{path.name}.{os.getpid()}")).write_bytes(data)
        draft.replace(path)

    def names_in(self, folder: str) -> list[str]:
        return [path.name for path in (self._folder / folder).glob("*")]


class RunArchive:
    def __init__(self, address: str) -> None:
        self._files = Files(address) if "://" in address else _Disk(address)

    def write(self, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            self._files.write(f"{_FOLDER}/{name}", data)
        for stem in self.stems()[:-KEPT_RUNS]:
            for suffix in ("series", "json"):
                self._files.write(f"{_FOLDER}/{stem}.{suffix}", None)

    def stems(self) -> list[str]:
        """Oldest first."""
        names = self._files.names_in(_FOLDER)
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))

    def records(self, known: Collection[str] = ()) -> list[RunRecord]:
        """Without those whose ids are known, and any that is damaged or from a newer tpunb."""
        found = []
        for stem in self.stems():
            if stem.rpartition("-")[2] not in known:
                with contextlib.suppress(ValueError):
                    data = self._files.read(f"{_FOLDER}/{stem}.json") or b""
                    found.append(RunRecord.model_validate_json(data))
        return found

    def series(self, record: RunRecord) -> bytes | None:
        return self._files.read(f"{_FOLDER}/{file_stem(record)}.series")
