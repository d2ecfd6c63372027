"""Parses a magic's line. A mistake raises TpunbError with the usage, and exits nothing."""

from __future__ import annotations

import argparse
import difflib
import re
import shlex
from typing import Any, NoReturn

from tpunb.errors import TpunbError

# What editors and chat programs make of quotes, spaces and a double hyphen.
_PLAIN_FORMS = str.maketrans({"“": '"', "”": '"', "‘": "'", "’": "'", "\u00a0": " "})
# A # starts a comment only after a space and outside quotes, so `--env KEY=a#b` keeps it.
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")
_TYPESET_FLAG = re.compile(r"(?<!\S)[–—]-?(?=[A-Za-z])")


class LineParser(argparse.ArgumentParser):
    def __init__(self, magic: str, usage: str = "") -> None:
        super().__init__(prog=magic, usage=f"{magic} {usage}".strip(), add_help=False)

    def parse(self, line: str) -> argparse.Namespace:
        plain = _TYPESET_FLAG.sub("--", line.translate(_PLAIN_FORMS))
        try:
            words = [_lower_flag(word) for word in shlex.split(_COMMENT.sub(r"\1", plain))]
        except ValueError as error:
            self.error(str(error).lower())
        arguments, unknown = self.parse_known_intermixed_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            flags = [flag for action in self._actions for flag in action.option_strings]
            close = difflib.get_close_matches(flag, flags, n=1)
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
                    words += [f"--{name}"] if item is True else [f"--{name}", str(item)]
        return shlex.join(words)

    def error(self, message: str) -> NoReturn:
        raise TpunbError(f"{self.prog}: {message}", f"Usage: {self.usage}")


def _lower_flag(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"{flag.lower()}{equals}{value}" if word.startswith("--") else word
