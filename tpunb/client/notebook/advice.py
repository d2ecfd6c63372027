"""Words a message's advice for where it is shown. What the user's own code said stays as it is."""

from __future__ import annotations

import re
from collections.abc import Callable

_MAGIC = re.compile(r"%tpu_(\w+)(?![\w ]*--on\b)")
# The magics that take `--on`, and that the terminal has by the same name.
_ABOUT_A_SLICE = {
    *("check", "fetch", "hibernate", "load", "logs", "pip", "pull", "push", "release", "rescue"),
    *("resize", "restart", "runs", "save", "saves", "stacks", "stop", "sync", "upload", "wait"),
}
_COMMANDS = {"slice": "reserve", "status": "status", **{name: name for name in _ABOUT_A_SLICE}}


def in_commands(message: str | BaseException) -> str:
    """For someone who has no magics."""

    def as_command(found: re.Match[str]) -> str:
        return f"tpunb {_COMMANDS[found[1]]}" if found[1] in _COMMANDS else found[0]

    return _reworded(message, as_command)


def directed_at(name: str, message: str | BaseException) -> str:
    """About a slice that is not the default, which the advice would otherwise act on."""

    def with_direction(found: re.Match[str]) -> str:
        return f"{found[0]} --on {name}" if found[1] in _ABOUT_A_SLICE else found[0]

    return _reworded(message, with_direction)


def _reworded(message: str | BaseException, replace: Callable[[re.Match[str]], str]) -> str:
    result = getattr(message, "result", None)
    users_lines = [
        line.strip()
        for error in (result.errors if result else ())
        for line in f"{error.traceback}\n{error.message}".splitlines()
        if _MAGIC.search(line)
    ]
    return "\n".join(
        line if any(own in line for own in users_lines) else _MAGIC.sub(replace, line)
        for line in str(message).split("\n")
    )
