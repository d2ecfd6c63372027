"""The file through which notebooks find the user's one emulator."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

from pydantic import BaseModel

from tpunb import settings


class EmulatorRecord(BaseModel):
    mark: str  # in the environment of every process that belongs to it
    folder: Path
    dashboard_port: int
    failure_path: Path = Path(os.devnull)  # says why it ended, and outlives its folder
    fixed_shapes: list[str] | None  # None: it grows on demand and exits when unused

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.dashboard_port}"

    @property
    def token_path(self) -> Path:
        return self.folder / "token"

    @property
    def socket_path(self) -> str:
        return str(self.folder / "control")

    @property
    def ready_path(self) -> Path:
        """Exists once Ray's head answers."""
        return self.folder / "ready"

    @property
    def folder_is_ours(self) -> bool:
        # After a reboot has cleared /tmp, anyone can make a folder of that name.
        return self.folder.is_dir() and self.folder.lstat().st_uid == os.getuid()

    def connect(self) -> socket.socket | None:
        """A connection to the supervisor, or None if it is gone."""
        if self.folder_is_ours:
            connection = socket.socket(socket.AF_UNIX)
            with contextlib.suppress(OSError):
                connection.connect(self.socket_path)
                return connection
            connection.close()
        return None

    def is_running(self) -> bool:
        if connection := self.connect():
            connection.close()
        return connection is not None


def emulator_file(suffix: str) -> Path:
    # A home folder can be shared between machines; an emulator cannot.
    return settings.state_dir() / f"emulator-{settings.machine()}.{suffix}"


def read_record() -> EmulatorRecord | None:
    try:
        return EmulatorRecord.model_validate_json(emulator_file("json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None
