"""The lines of the magics that `tpunb submit` reads too."""

from __future__ import annotations

import argparse
import re

from tpunb.client.notebook.arguments import LineParser

_CELL_OPTIONS = "[--timeout 10m] [--background] [-i NAME] [-o NAME]"
_LEADING_OPTIONS = re.compile(
    r"(?:\s*(?:--background|--resume|(?:--[A-Za-z]+|-[io])(?:=|\s+)\S+))*"
)
_DIRECTION = re.compile(
    r""""[^"]*"|'[^']*'|(?<!\S)#.*|(?<!\S)(?:--|[–—]-?)on(?:=|\s+)(\S+)""", re.I
)


def cell_parser(magic: str, own_options: str) -> LineParser:
    parser = LineParser(magic, f"{own_options} {_CELL_OPTIONS}")
    parser.add_argument("--timeout", nargs="+")
    parser.add_argument("--background", action="store_true")
    parser.add_argument("-i", "--input", nargs="+", action="extend", default=[])
    parser.add_argument("-o", "--output", nargs="+", action="extend", default=[])
    return parser


def add_load_options(parser: LineParser) -> None:
    parser.add_argument("--mesh", action="append", default=[])
    parser.add_argument("--without", action="append", default=[])


RUN = cell_parser(
    "%%tpu", "[--hosts 0,2-3] [--show 0] [--resume] [--then hibernate|release] [--keep PATH]"
)
RUN.add_argument("--resume", action="store_true")
RUN.add_argument("--hosts", nargs="+")
RUN.add_argument("--show", nargs="+")
RUN.add_argument("--then")
RUN.add_argument("--keep", nargs="+", action="extend", default=[])
RUN.add_argument("--auto", action="store_true")  # the line was added by %tpu_auto

SLICE = LineParser(
    "%tpu_slice",
    "TOPOLOGY CHIP [--slices N] [--name NAME] [--wait 30m] [--idle 60m] [--env NAME[=VALUE]] "
    "[--pip PACKAGES] [--sync PATH] [--exclude PATTERN] "
    "[--guard agree|detect] [--force] [--store PATH] "
    "[--autosave 10m] [--fresh] [--mesh data=8,model=4] [--without NAME] [--add] [--price 1.35] "
    "[--budget 50] [--max-time 8h]",
)
SLICE.add_argument("shape", nargs="*")
SLICE.add_argument("--slices", type=int, default=1)
SLICE.add_argument("--name")
SLICE.add_argument("--wait", default="30m")
SLICE.add_argument("--idle")
SLICE.add_argument("--env", action="append", default=[])
SLICE.add_argument("--pip", nargs="+", action="extend", default=[])
SLICE.add_argument("--sync", nargs="?", const=".", action="append", default=[])
SLICE.add_argument("--exclude", nargs="+", action="extend")
SLICE.add_argument("--guard")
SLICE.add_argument("--force", action="store_true")
SLICE.add_argument("--store")
SLICE.add_argument("--autosave")
SLICE.add_argument("--fresh", action="store_true")
SLICE.add_argument("--add", action="store_true")
for _flag in ("--price", "--budget", "--max-time"):
    SLICE.add_argument(_flag)
add_load_options(SLICE)

PUSH = LineParser("%tpu_push", "NAME… [--scatter | --sharding EXPRESSION] [--driver]", driver=True)
PUSH.add_argument("names", nargs="+")
PUSH.add_argument("--scatter", action="store_true")
PUSH.add_verbatim("--sharding")

SYNC = LineParser("%tpu_sync", "[PATH…] [--exclude PATTERN…] [--off]")
SYNC.add_argument("paths", nargs="*")
SYNC.add_argument("--exclude", nargs="+", action="extend")
SYNC.add_argument("--off", action="store_true")


def split_direction(line: str, has_statement: bool = False) -> tuple[str | None, str]:
    """The slice that `--on` names, and the line without that."""
    leading = _LEADING_OPTIONS.match(line) if has_statement else None
    found = next(
        (m for m in _DIRECTION.finditer(line, 0, leading.end() if leading else len(line)) if m[1]),
        None,
    )
    return (
        (found[1].strip("'\""), line[: found.start()] + line[found.end() :])
        if found
        else (None, line)
    )


def split_statement(line: str) -> tuple[argparse.Namespace, str]:
    """The options and the statement of a `%tpu` line."""
    leading = _LEADING_OPTIONS.match(line)
    assert leading is not None
    if not (statement := line[leading.end() :].strip()):
        RUN.error("%tpu needs a statement; for a whole cell, write %%tpu")
    return RUN.parse(leading[0]), statement
