"""One line of the doctor's report."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tpunb.errors import TpunbError

_MARKS = {"ok": "✓", "note": "!", "failed": "✗"}


@dataclass(frozen=True)
class Check:
    subject: str
    verdict: Literal["ok", "note", "failed"]
    text: str

    def __str__(self) -> str:
        first, _, rest = self.text.partition("\n")
        remedy = textwrap.indent(textwrap.dedent(rest), "    ")
        return f"{_MARKS[self.verdict]} {self.subject}: {first}\n{remedy}".rstrip()


def attempt(subject: str, look: Callable[[], str]) -> Check:
    try:
        return Check(subject, "ok", look())
    except TpunbError as error:
        return Check(subject, "failed", str(error))
