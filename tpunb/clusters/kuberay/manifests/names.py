"""Kubernetes' and Cloud Storage's rules for names."""

from __future__ import annotations

import re

from tpunb.errors import TpunbError

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"


def kubernetes_name(typed: str, what: str) -> str:
    return _checked(typed, what, 63, rf"{_LABEL}(\.{_LABEL})*", "")


def namespace_name(typed: str) -> str:
    return _checked(typed, "a namespace", 63, _LABEL, "")


def ray_name(typed: str, what: str, longest: int) -> str:
    """The API server takes more, and the operator then never starts it."""
    return _checked(typed, what, longest, rf"(?=[a-z]){_LABEL}", ", starting with a letter")


def bucket_url(typed: str) -> str:
    """`gs://NAME[/FOLDER]`, from that or from the bare name."""
    name, _, folder = re.sub(r"(?i)^gs://", "", typed.strip()).partition("/")
    is_bucket = re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", name.lower())
    if not is_bucket or not re.fullmatch(r"[\w./=-]{0,512}", folder, re.ASCII):
        raise TpunbError(
            f"{typed[:70]!r} is not a Cloud Storage bucket.",
            "Write it like gs://my-bucket or gs://my-bucket/folder.",
        )
    return f"gs://{name.lower()}/{folder.strip('/')}".rstrip("/")


def _checked(typed: str, what: str, longest: int, pattern: str, more: str) -> str:
    name = typed.strip().lower()
    if len(name) > longest or not re.fullmatch(pattern, name):
        raise TpunbError(
            f"{typed[:70]!r} cannot name {what}.",
            f"Use up to {longest} letters, digits and dashes{more}.",
        )
    return name
