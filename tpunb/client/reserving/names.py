"""Slice names: checking the user's, and making the default."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import secrets
from pathlib import PurePath

from tpunb import settings
from tpunb.errors import TpunbError

_LONGEST_NAME = 80


def slice_name(typed: str | None) -> str:
    if typed is None:
        return _default_name()
    name = typed.strip().lower()
    if not re.fullmatch(rf"\w[\w.-]{{0,{_LONGEST_NAME - 1}}}", name):
        raise TpunbError(
            f"{typed[:_LONGEST_NAME]!r} cannot name a slice.",
            f"Use up to {_LONGEST_NAME} letters, digits, dots, dashes and underscores.",
        )
    return name


def default_driver_name() -> str:
    suffix = "-driver"
    return _default_name()[: _LONGEST_NAME - len(suffix)] + suffix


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
