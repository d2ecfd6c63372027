"""Which of a host's files are secrets, or hold one, and so must stay out of the store."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tpunb._util import credentials
from tpunb._util.credentials import Secret
from tpunb.host.workspace import Workspace


def env_file_secrets(workspace: Workspace) -> list[Secret]:
    """What a `.env` holds may have been read into variables."""
    found = []
    for parent, _, names in os.walk(workspace.work):
        for name in filter(credentials.is_secret_file, names):
            with contextlib.suppress(OSError):
                text = Path(parent, name).read_text(errors="replace")
                found += credentials.secrets_in_env_file(text)
    return found


class FileSecrets:
    def __init__(self, workspace: Workspace, secrets: Sequence[Secret]) -> None:
        self.values = [
            (name, os.fsencode(value))
            for name, value in sorted({*secrets, *env_file_secrets(workspace)})
            if len(value) >= credentials.SHORTEST
        ]
        self._key_files = {
            Path(path).resolve() for path in credentials.key_files(os.environ.items())
        }

    def is_secret_file(self, path: Path) -> bool:
        return credentials.is_secret_file(path.name) or path in self._key_files

    def name_in(self, blocks: Iterable[bytes]) -> str | None:
        """Of a secret in a file's contents. It takes every block."""
        found, previous = None, b""
        overlap = max((len(value) for _, value in self.values), default=1)
        for block in blocks:
            for name, value in self.values:
                if value in block or value in previous[-overlap:] + block[:overlap]:
                    found = name
            previous = block
        return found
