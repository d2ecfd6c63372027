"""Cuts a stream of text into lines, the same way however it was split on arrival. Pure."""

from __future__ import annotations

import re

LONGEST_LINE = 1 << 16
# What a carriage return lets later text overwrite, as in a hand-made progress line.
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)


class LineBuffer:
    def __init__(self) -> None:
        self.open_line = ""
        self.open_since = 0.0

    def feed(self, text: str, now: float) -> list[str]:
        """The lines that `text` completes, with their line ends. A very long one comes in parts."""
        if not self.open_line or "\n" in text:
            self.open_since = now
        text = self.open_line + text
        if "\r" in text:
            text = re.sub(r"\r+\n", "\n", _OVERWRITTEN.sub("", text))
        *complete, self.open_line = text.split("\n")
        lines = [f"{line}\n" for line in complete]
        if len(text) <= LONGEST_LINE:
            return lines
        parts = [part for line in lines for part in _cut(line)]
        if self.open_line:
            *full, self.open_line = _cut(self.open_line)
            parts += full
        return parts

    def close(self) -> str:
        line, self.open_line = self.open_line.rstrip("\r"), ""
        return line


def _cut(line: str) -> list[str]:
    return [line[start : start + LONGEST_LINE] for start in range(0, len(line), LONGEST_LINE)]
