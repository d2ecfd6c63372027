"""Tells secrets from ordinary settings, in the environment, in files and in a cell's text. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

SHORTEST = 6  # a shorter value turns up in other texts by chance
ANSWER = "getpass()"  # the name of what was typed at a password prompt

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|KEY|CREDENTIALS?|COOKIE)(_|$)|(^|_)(PASS|PAT|AUTH|DSN)$",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"://[^/\s@]+@|^(hf_|sk-|gh[pousr]_|glpat-|xox[abp]-|Bearer )")
_RUN_OF_CHARACTERS = re.compile(r"[A-Za-z0-9]+")
_WORD = re.compile(r"([A-Z]?[a-z]+|[A-Z]+){0,3}\d*([A-Za-z]\d*)?")  # bfloat16, ResNet50, v5e, 1e3
_LONGEST_WORD = 20
_SHORTEST_TOKEN = 16
_HEXADECIMAL = re.compile(r"[0-9a-f-]{32,}", re.IGNORECASE)
_LABEL_NAME = re.compile(r"(^|_)(ID|NAME|TAG|SHA|HASH|COMMIT|REVISION|VERSION)$", re.IGNORECASE)
_LOCATION = re.compile(r"[/~]|\.\.?/|\w+://[^?]*$|--")  # a path, an address or flags
_SECRET_FILE = re.compile(
    r"\.env(\.(?!example$|sample$|template$).+)?|.+\.env|\.envrc|[._]netrc|\.git-credentials"
    r"|\.pypirc|id_(rsa|dsa|ecdsa|ed25519)|kaggle\.json|credentials(\.json)?"
)
_ASSIGNMENTS = [
    re.compile(r"""environ\[\s*["'](\w+)["']\s*\]\s*=\s*["']([^"'\n]+)["']"""),
    re.compile(r"""(?:environ\.setdefault|putenv)\(\s*["'](\w+)["']\s*,\s*["']([^"'\n]+)["']"""),
    re.compile(r"^\s*%(?:set_)?env\s+(\w+)[=\s]+(\S+)", re.MULTILINE),
]
_NAMED_TEXT = re.compile(r"""(\w+)["']?\s*[=:]\s*["']([^"'\s]+)["']""")
_ENV_FILE_LINE = re.compile(
    r"""^[ \t\ufeff]*(?:export\s+)?(\w+) *= *(?:"([^"\n]*)"|'([^'\n]*)'|(\S*))""", re.MULTILINE
)


class Secret(NamedTuple):
    name: str
    value: str

    def __repr__(self) -> str:
        return f"Secret({self.name})"


def is_secret(name: str, value: str) -> bool:
    """By its name, by its form, or since it is not made of words and numbers."""
    if _SECRET_VALUE.search(value):
        return True
    if _SECRET_NAME.search(name):
        return bool(value) and not _is_path(value)
    if len(value) < _SHORTEST_TOKEN or _LOCATION.match(value) or _LABEL_NAME.search(name):
        return False
    if _HEXADECIMAL.fullmatch(value):
        return True
    parts = _RUN_OF_CHARACTERS.findall(value)
    return not all(len(part) <= _LONGEST_WORD and _WORD.fullmatch(part) for part in parts)


def secrets_among(variables: Iterable[tuple[str, str]]) -> list[Secret]:
    return [Secret(name, value) for name, value in variables if is_secret(name, value)]


def secrets_in_code(code: str) -> list[Secret]:
    """Those that a cell spells out, which its record must hide before the cell has even run."""
    assigned = [pair for pattern in _ASSIGNMENTS for pair in pattern.findall(code)]
    tokens = [pair for pair in _NAMED_TEXT.findall(code) if _is_token(*pair)]
    return secrets_among(dict.fromkeys([*assigned, *tokens]))


def secrets_in_env_file(text: str) -> list[Secret]:
    return secrets_among((name, "".join(forms)) for name, *forms in _ENV_FILE_LINE.findall(text))


def is_secret_file(path: str) -> bool:
    return bool(_SECRET_FILE.fullmatch(PurePosixPath(path).name.lower()))


def key_files(variables: Iterable[tuple[str, str]]) -> list[str]:
    """What the likes of GOOGLE_APPLICATION_CREDENTIALS point at."""
    return [value for name, value in variables if _SECRET_NAME.search(name) and _is_path(value)]


def _is_token(name: str, value: str) -> bool:
    """In code, `key="weights"` and `pad_token="<pad>"` are no secrets, so the value must tell."""
    return bool(_SECRET_NAME.search(name)) and len(value) > _LONGEST_WORD and is_secret("", value)


def _is_path(value: str) -> bool:
    return bool(re.fullmatch(r"[\w./~ -]+\.(json|pem|p12|txt|ya?ml)", value))
