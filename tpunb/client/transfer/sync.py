"""Keeps the hosts' copy of a local folder up to date."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import msgpack

from tpunb.client.transfer.source_tree import list_files
from tpunb.client.transfer.stream import Transfer
from tpunb.errors import TpunbError
from tpunb.protocol import messages as m


def locate(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))


def find_root(path: str | os.PathLike[str]) -> Path:
    if not (root := locate(path)).exists():
        raise TpunbError(f"There is no {root} to sync.", "Give a folder or a file.")
    return root


class SyncedFolder:
    def __init__(self, root: Path, home: Path) -> None:
        """`home` is the notebook's folder."""
        self.root, self.home = root, home
        folder = root if root.is_dir() else root.parent
        is_package = (folder / "__init__.py").exists()
        # Below the notebook's folder it keeps its place, so that relative paths still work.
        if folder.is_relative_to(home):
            self._place = PurePosixPath(folder.relative_to(home))
        else:
            self._place = PurePosixPath(folder.name if is_package else "")
        self.import_root = self._place.parent if is_package else self._place
        self.forget()

    def files(self) -> dict[str, Path]:
        """By their place on the hosts."""
        folder = self.root if self.root.is_dir() else self.root.parent
        return {str(self._place / path): folder / path for path in list_files(self.root)}

    def forget(self) -> None:
        """The hosts may have lost their copy."""
        self._shipped: dict[str, tuple[tuple[int, ...], str]] | None = None

    def ship_changes(self, open_transfer: Callable[[], Transfer]) -> int:
        """Returns how many files it sent."""
        before, now, contents = self._shipped or {}, {}, {}
        folder = self.root if self.root.is_dir() else self.root.parent
        try:
            for path, status in list_files(self.root).items() if self.root.exists() else ():
                name, stamp = (
                    str(self._place / path),
                    (status.st_ctime_ns, status.st_size, status.st_ino),
                )
                if name in before and before[name][0] == stamp:
                    now[name] = before[name]
                    continue
                with contextlib.suppress(FileNotFoundError):  # an editor's temporary file
                    contents[name] = (folder / path).read_bytes()
                    mode = "x" if status.st_mode & 0o100 else "-"
                    now[name] = (stamp, hashlib.sha256(contents[name]).hexdigest()[:16] + mode)
        except OSError as error:
            raise TpunbError(
                f"Cannot read {error.filename} to sync it: {error.strerror}.",
                "List it in a .gitignore.",
            ) from None
        if now != self._shipped:
            digests = {name: digest for name, (_, digest) in now.items()}
            header = msgpack.packb([str(self.root), str(self.import_root), digests, list(contents)])
            blocks = [header, *contents.values()]
            with open_transfer() as transfer:
                transfer.push("files", [m.Segment(size=len(block)) for block in blocks], blocks)
            self._shipped = now
        return len(contents)
