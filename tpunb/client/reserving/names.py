"""Slice names: checking the user's, and making the default."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import secrets
from pathlib import PurePath

from tpunb import settings
from tpunb._util.names import LONGEST_NAME, read_name


def slice_name(typed: str | None) -> str:
    return _default_name() if typed is None else read_name(typed, "a slice")


def default_driver_name() -> str:
    suffix = "-driver"
    return _default_name()[: LONGEST_NAME - len(suffix)] + suffix


def slug(text: str, length: int) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", text.lower())[:length].strip("-")


def _default_name() -> str:
    parts = [slug(settings.owner(), 20), slug(settings.machine(), 20)]
    if notebook := settings.notebook_path():
        # The hash tells apart notebooks of one name in different folders.
        digest = hashlib.sha256(os.fsencode(f"{settings.machine()}:{notebook}")).hexdigest()
        parts += [slug(PurePath(notebook).stem, 30), digest[:4]]
    else:
        parts.append(_process_tag(os.getpid()))
    return "-".join(filter(None, parts))


@functools.cache
def _process_tag(_pid: int) -> str:
    return secrets.token_hex(4)
