"""Parses a magic's line. A mistake raises TpunbError with the usage, and exits nothing."""

from __future__ import annotations

import argparse
import difflib
import re
import shlex
from collections.abc import Iterable
from typing import Any, NoReturn

from tpunb._util.units import join_durations
from tpunb.errors import TpunbError

# What editors and chat programs make of quotes, spaces and a double hyphen.
_PLAIN_FORMS = str.maketrans({"“": '"', "”": '"', "‘": "'", "’": "'", "\u00a0": " "})
# A # starts a comment only after a space and outside quotes, so `--env KEY=a#b` keeps it.
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")
_TYPESET_FLAG = re.compile(r"(?<!\S)[–—]-?(?=[A-Za-z])")
# As in `--mesh data = 8, model=4` and `--without a, b`, which are each one value.
_SPACED_LIST = re.compile(r"(?i)(?:(?<=--mesh[ =])|(?<=--without[ =]))[\w.]+(?:\s*[=:,]\s*[\w.]+)+")

PARSERS: dict[str, LineParser] = {}  # by magic, for completion


def split_words(line: str) -> list[str]:
    try:
        return _words_of(line)
    except ValueError as error:
        raise TpunbError(f"Cannot read that line: {str(error).lower()}.") from None


def split_items(words: Iterable[str]) -> list[str]:
    """At spaces and at commas."""
    return " ".join(words).replace(",", " ").split()


def split_names(words: Iterable[str]) -> list[str]:
    """`a b`, `a,b` and `a, b` are all two names."""
    names = split_items(words)
    for name in names:
        if not name.isidentifier():
            raise TpunbError(f"{name[:40]!r} is not a variable's name.", "Assign it to one first.")
    return names


class LineParser(argparse.ArgumentParser):
    def __init__(self, magic: str, usage: str = "", driver: bool = False) -> None:
        super().__init__(prog=magic, usage=f"{magic} {usage}".strip(), add_help=False)
        self._verbatim: str | None = None
        PARSERS[magic] = self
        if driver:
            self.add_argument("--driver", action="store_true")

    def add_verbatim(self, flag: str) -> None:
        """An option whose value is Python, so that a call in it keeps its quotes and spaces."""
        self._verbatim = flag
        self.add_argument(flag)

    def flags(self) -> list[str]:
        flags = [flag for action in self._actions for flag in action.option_strings]
        return [flag for flag in flags if flag != "--auto"]

    def choices(self) -> list[str]:
        return [choice for action in self._actions for choice in action.choices or ()]

    def parse(self, line: str) -> argparse.Namespace:
        if self._verbatim:
            call = rf"({self._verbatim}[=\s]\s*)([\w.]+[(\[].*[)\]])"
            line = re.sub(call, lambda m: m[1] + shlex.quote(m[2]), line.translate(_PLAIN_FORMS))
        line = _SPACED_LIST.sub(lambda found: re.sub(r"\s+", "", found[0]), line)
        try:
            words = join_durations(_words_of(line))
        except ValueError as error:
            self.error(str(error).lower())
        if not words and not self._get_positional_actions():
            return self.parse_known_args([])[0]  # the way below costs a short cell a millisecond
        arguments, unknown = self.parse_known_intermixed_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag, self.flags(), n=1)
            self.error(
                f"it does not take {flag[:40]}{f'; did you mean {close[0]}?' if close else ''}"
            )
        return arguments

    def unparse(self, options: dict[str, Any], leave_out: str) -> str:
        """The options that differ from their defaults, as they would be typed."""
        words = []
        for name, value in options.items():
            if name != leave_out and value != self.get_default(name):
                for item in value if isinstance(value, list) else [value]:
                    flag = f"--{name.replace('_', '-')}"
                    words += [flag] if item is True else [flag, str(item)]
        return shlex.join(words)

    def error(self, message: str) -> NoReturn:
        raise TpunbError(f"{self.prog}: {message}", f"Usage: {self.usage}")


def _words_of(line: str) -> list[str]:
    plain = _TYPESET_FLAG.sub("--", line.translate(_PLAIN_FORMS))
    return [_lower_flag(word) for word in shlex.split(_COMMENT.sub(r"\1", plain))]


def _lower_flag(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"{flag.lower()}{equals}{value}" if word.startswith("--") else word
