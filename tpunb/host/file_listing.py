"""The files on this host that a path or a glob names, for a fetch or for `--keep`."""

from __future__ import annotations

import glob
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import msgpack

from tpunb.errors import TpunbError

_MOST_FILES = 100_000


class Match(NamedTuple):
    path: Path
    name: str  # that its copy gets
    size: int


def find_matches(typed: str) -> list[Match]:
    pattern = os.path.expandvars(os.path.expanduser(typed))
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    names: dict[Path, Path] = {}
    for match in map(Path, sorted(matches)):
        # A relative path keeps its folders; any other starts at its last part.
        is_below = not match.is_absolute() and ".." not in match.parts
        name = match if is_below else Path(Path(os.path.abspath(match)).name)
        for path in match.rglob("*") if match.is_dir() else [match]:
            if path.is_file():
                names[path.absolute()] = name / path.relative_to(match)
            if len(names) > _MOST_FILES:
                raise TpunbError(f"That is over {_MOST_FILES:,} files.", "Fetch an archive.")
    return [Match(path, name.as_posix(), path.stat().st_size) for path, name in names.items()]


def list_matches(matches: list[Match], with_digests: bool) -> bytes | None:
    listing = [[m.name, m.size, digest_of(m.path) if with_digests else ""] for m in matches]
    return bytes(msgpack.packb(listing)) if listing else None


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
