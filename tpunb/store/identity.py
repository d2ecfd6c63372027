"""A store has a random id. Without it, a folder whose mount has gone would look merely empty."""

from __future__ import annotations

import secrets

from tpunb.store.opening import open_files

_FILE = "+id"  # no owner's folder starts with a plus sign


def read_id(store: str) -> str | None:
    data = open_files(store).read(_FILE)
    return data.decode(errors="replace").strip() if data else None


def make_id(store: str) -> str | None:
    """Unless it has one. It is read back, since another slice may have come first."""
    if not read_id(store):
        open_files(store).write(_FILE, secrets.token_hex(8).encode())
    return read_id(store)


def not_the_same(store: str) -> str:
    return f"{store} is not the store that it was. Its mount may be gone, or it was emptied."
