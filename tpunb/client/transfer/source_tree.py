"""Lists the files of a local folder that are to be shipped."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from tpunb._util.units import format_bytes
from tpunb.errors import TpunbError

MAX_FILE_BYTES = 10 << 20
MAX_TOTAL_BYTES = 200 << 20
MAX_FILES = 20_000
# Notebooks are saved all the time, and hold their outputs.
_NEVER = GitIgnoreSpec.from_lines(
    [
        ".git",
        "__pycache__/",
        ".ipynb_checkpoints/",
        "*.ipynb",
        "node_modules/",
        ".tpunb-*",
        ".*_cache/",
    ]
)
_REMEDY = "List it in a .gitignore, or sync a smaller folder. Keep data on shared storage."

_Rules = list[tuple[str, GitIgnoreSpec]]  # each with the folder that it applies to


def list_files(root: Path) -> dict[str, os.stat_result]:
    """By path below `root`. Raises as soon as a limit is passed."""
    found, total = {}, 0
    for path, status in (
        [(str(root), root.stat())]
        if root.is_file()
        else _walk(str(root), _rules_above(root), set())
    ):
        found[os.path.relpath(path, root if root.is_dir() else root.parent)] = status
        total += status.st_size
        if status.st_size > MAX_FILE_BYTES:
            size, limit = format_bytes(status.st_size), format_bytes(MAX_FILE_BYTES)
            raise TpunbError(
                f"{path} is {size}, over the {limit} that sync takes for a file.", _REMEDY
            )
        if total > MAX_TOTAL_BYTES or len(found) > MAX_FILES:
            limits = f"{format_bytes(MAX_TOTAL_BYTES)} or {MAX_FILES:,} files"
            raise TpunbError(f"{root} holds over {limits}, reached at {path}.", _REMEDY)
    return found


def _walk(folder: str, rules: _Rules, above: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    if (real := os.path.realpath(folder)) in above:  # a link to a folder above it
        return
    rules = rules + _rules_in(folder)
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_ignored(
                entry.path + "/" * entry.is_dir(), entry.name + "/" * entry.is_dir(), rules
            ):
                continue
            if entry.is_file():
                yield entry.path, entry.stat()
            elif entry.is_dir() and not os.path.exists(f"{entry.path}/pyvenv.cfg"):
                yield from _walk(entry.path, rules, above | {real})


def _is_ignored(path: str, name: str, rules: _Rules) -> bool:
    if _NEVER.match_file(name):
        return True
    verdicts = (spec.check_file(path[len(base) + 1 :]).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _rules_in(folder: str) -> _Rules:
    if not os.path.isfile(file := f"{folder}/.gitignore"):
        return []
    lines = Path(file).read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    try:
        return [(folder, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise TpunbError(f"Cannot read {file}: {error}", "Mend or remove that line.") from None


def _rules_above(root: Path) -> _Rules:
    """Those of the repository that the folder is in."""
    folders = [root, *root.parents]
    top = next((n for n, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    return [rule for folder in reversed(folders[1 : top + 1]) for rule in _rules_in(str(folder))]
