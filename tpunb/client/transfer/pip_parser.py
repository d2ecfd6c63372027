"""Has pip read an install's words and the files that they name. A script, since pip is no library.

It takes the words as JSON, and prints pairs of a long option and its value. A requirement's option
is empty, and a constraint's is `--constraint`.
"""

from __future__ import annotations

import json
import optparse
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from pip._internal.commands import create_command
from pip._internal.exceptions import PipError
from pip._internal.network.session import PipSession
from pip._internal.req import req_file

Pair = tuple[str, str | None]


class _Recorder(optparse.OptionParser):
    def __init__(self) -> None:
        super().__init__(add_help_option=False)
        self.pairs: list[Pair] = []
        for option in create_command("install").parser.option_list_all:
            flags: list[str] = option._short_opts + option._long_opts
            kind = "string" if option.takes_value() else None
            self.add_option(*flags, action="callback", callback=self._note, type=kind)

    def read(self, words: list[str]) -> list[Pair]:
        self.pairs = []
        _, rest = self.parse_args(words)
        return [*(("", word) for word in rest), *self.pairs]

    def error(self, msg: str) -> NoReturn:
        raise PipError(msg)

    def _note(self, option: optparse.Option, _typed: str, value: str | None, _parser: Any) -> None:
        self.pairs.append((option.get_opt_string(), value))


def _read_file(path: str, is_constraint: bool, recorder: _Recorder) -> Iterator[Pair]:
    parse_line = req_file.get_line_parser(None)

    def keep_options(line: str) -> tuple[str, optparse.Values]:
        requirement, options = parse_line(line)
        options.typed = req_file.break_args_options(line)[1]
        return requirement, options

    parser = req_file.RequirementsFileParser(PipSession(), keep_options)
    for line in parser.parse(os.path.expanduser(path), is_constraint):
        if line.args:
            yield "--constraint" * line.constraint, f"{line.args} {line.opts.typed}".strip()
        else:
            yield from recorder.read(shlex.split(line.opts.typed))


def _read(words: list[str]) -> Iterator[Pair]:
    recorder = _Recorder()
    for flag, value in recorder.read(words):
        if value and flag in ("--requirement", "--constraint"):
            yield from _read_file(value, flag == "--constraint", recorder)
        else:
            yield flag, value


if __name__ == "__main__":
    try:
        print(json.dumps(list(_read(json.load(sys.stdin)))))
    except (PipError, OSError, UnicodeError, RecursionError) as error:
        sys.exit(str(error))
