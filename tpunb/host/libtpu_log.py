"""The errors in libtpu's own log files, which are all that explains many of its failures."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_ERROR_LINE = re.compile(r"^[EF]\d{4} .*", re.MULTILINE)
_READ_BYTES = 1 << 18
_SHOWN_LINES, _SHOWN_CHARS = 4, 400


def last_errors(folder: str | None, pid: int) -> str:
    """A process has a file for each severity, named with its id, and an error is in several."""
    lines: set[str] = set()
    for path in Path(folder).glob(f"*.{pid}") if folder else ():
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _READ_BYTES))
            lines.update(_ERROR_LINE.findall(file.read().decode(errors="replace")))
    latest = sorted(lines, key=lambda line: line[1:])[-_SHOWN_LINES:]
    return "\n".join(f"libtpu: {line[:_SHOWN_CHARS]}" for line in latest)
