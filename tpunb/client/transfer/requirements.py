"""Reads what follows `pip install`, with requirements files from the notebook's machine."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from tpunb.errors import TpunbError
from tpunb.protocol import messages as m

_SOURCES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host")
_SOURCE_FLAGS = ("--no-index", "--pre", "--no-build-isolation", "--no-cache-dir", "--prefer-binary")
_RESOLVING_FLAGS = ("-U", "--upgrade", "--no-deps", "--force-reinstall")
_IGNORED = re.compile(r"-q+|--quiet|--hash=.*")
_COMPARISONS = ("==", "!=", "~=", "<=", ">=", "<", ">")
_DEEPEST = 10


def install_request(words: Iterable[str] | str) -> m.Install:
    words = shlex.split(words) if isinstance(words, str) else list(words)
    words = [word.rstrip(",") for word in words if word != ","]  # `optax, flax`
    request = m.Install(requirements=[])
    _read_words(words[1:] if words and words[0].lower() == "install" else words, request, Path(), 0)
    if not request.requirements:
        raise TpunbError("No package was named.", "Give names, or a file with -r requirements.txt.")
    return request


def _read_words(words: list[str], request: m.Install, folder: Path, depth: int) -> None:
    rest = iter(words)
    for word in rest:
        flag, _, attached = (
            word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        )
        if _IGNORED.fullmatch(word):
            continue
        if request.requirements and _is_spaced_version(request.requirements[-1], word):
            is_second = word.startswith(_COMPARISONS) and re.search(
                "[=<>]", request.requirements[-1]
            )
            request.requirements[-1] += f",{word}" if is_second else word
        elif not word.startswith("-") and not word.lower().endswith((".txt", ".in")):
            request.requirements.append(word)
        elif not word.startswith("-"):
            _read_file(folder / word, request, depth)
        elif flag in ("-r", "--requirement"):
            _read_file(folder / (attached or _value(flag, rest)), request, depth)
        elif flag in _SOURCES:
            request.sources += [flag, attached or _value(flag, rest)]
        elif word in _SOURCE_FLAGS:
            request.sources.append(word)
        elif word in (*_RESOLVING_FLAGS, "-qU", "-Uq"):
            request.options.append(word)
        else:
            raise TpunbError(
                f"%tpu_pip does not take {flag[:40]}.",
                "For your own code, use %tpu_sync." if flag in ("-e", "--editable") else "",
                f"It takes -r, {', '.join(_RESOLVING_FLAGS + _SOURCES + _SOURCE_FLAGS)}.",
            )


def _is_spaced_version(before: str, word: str) -> bool:
    """As in `optax >= 0.2`, which a shell would never pass on but a magic does."""
    return word.startswith(_COMPARISONS) or before.endswith(_COMPARISONS)


def _value(flag: str, rest: Iterator[str]) -> str:
    if (value := next(rest, None)) is None:
        raise TpunbError(f"{flag} needs a value.")
    return value


def _read_file(path: Path, request: m.Install, depth: int) -> None:
    if depth > _DEEPEST:
        raise TpunbError(f"{path} includes itself.")
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise TpunbError(
            f"Cannot read {path}: {cause}.", "Give a UTF-8 requirements file on this machine."
        ) from None
    for raw in text.replace("\\\n", " ").splitlines():
        line = os.path.expandvars(re.sub(r"(^|\s)(#|--hash[= ]).*", "", raw).strip())
        if line.startswith("-"):
            _read_words(line.split(), request, path.parent, depth + 1)
        elif line:
            request.requirements.append(line)
