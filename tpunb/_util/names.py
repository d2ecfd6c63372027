"""The names that users give to slices and to saves."""

from __future__ import annotations

import re

from tpunb.errors import TpunbError

LONGEST_NAME = 80


def read_name(typed: str, what: str, error: type[TpunbError] = TpunbError) -> str:
    name = typed.strip().lower()
    if not re.fullmatch(rf"\w[\w.-]{{0,{LONGEST_NAME - 1}}}", name):
        raise error(
            f"{typed[:LONGEST_NAME]!r} cannot name {what}.",
            f"Use up to {LONGEST_NAME} letters, digits, dots, dashes and underscores.",
        )
    return name
