"""How a store is written, and where a session lies in it. Pure."""

from __future__ import annotations

import os
import posixpath
import re
from urllib.parse import quote

from tpunb.errors import SaveError
from tpunb.protocol import BUCKET_VARIABLE
from tpunb.store import head_disk

_LONGEST = 500
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]")
_FORMS = (
    "Write gs://BUCKET/FOLDER, s3://BUCKET/FOLDER, a folder that all hosts share, head or none."
)


def parse_store(typed: str, is_this_machine: bool) -> str:
    """Its one spelling. Empty for none."""
    text = typed.strip()
    if not text or len(text) > _LONGEST or not text.isprintable():
        raise SaveError(f"{text[:40]!r} is not a store.", _FORMS)
    if text.lower() in ("none", "off"):
        return ""
    if text.lower() in ("head", head_disk.STORE) and not is_this_machine:
        return head_disk.STORE
    if found := re.fullmatch(r"([A-Za-z]\w*):/+(.*)", text):
        scheme, (bucket, _, path) = found[1].lower(), found[2].partition("/")
        if scheme == "file":
            return _folder(f"/{found[2]}")
        if scheme not in ("gs", "gcs", "s3") or not _BUCKET.fullmatch(bucket.lower()):
            raise SaveError(f"{scheme}://… names no bucket that tpunb can use.", _FORMS)
        return f"{scheme.replace('gcs', 'gs')}://{bucket.lower()}{_folder(f'/{path}')}".rstrip("/")
    if is_this_machine:
        text = os.path.abspath(os.path.expanduser(text))
    if not text.startswith("/"):
        raise SaveError(f"{text[:80]} is no absolute path, and each host has its own home.", _FORMS)
    return _folder(text)


def bucket_store() -> str | None:
    """On a RayCluster that was made with a bucket."""
    bucket = os.environ.get(BUCKET_VARIABLE)
    return f"{bucket.rstrip('/')}/tpunb" if bucket else None


def cluster_store() -> str:
    """On the head: the default."""
    return bucket_store() or head_disk.STORE


def describe_store(store: str) -> str:
    return "the head's disk" if store == head_disk.STORE else store


def session_folder(store: str, owner: str, name: str) -> str:
    """By owner too, since loading runs code and two users can choose one name."""
    return f"{store.rstrip('/')}/{quote(owner, safe='@')}/{name}"


def compile_cache_folder(store: str) -> str:
    """One for everyone. No owner's folder starts with a plus sign."""
    return f"{store.rstrip('/')}/+compiled"


def _folder(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))
