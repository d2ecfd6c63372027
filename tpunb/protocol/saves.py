"""The record of one save. It is stored as JSON, so a change of meaning here raises its format."""

from __future__ import annotations

import re
from datetime import datetime, timezone
from typing import Literal

from pydantic import BaseModel, ConfigDict

from tpunb._util.names import read_name
from tpunb.errors import SaveError

FORMAT = 1
AUTOMATIC = "auto"  # begins each automatic save's name, and alone means all of them
_AUTOMATIC_NAME = re.compile(rf"{AUTOMATIC}(-\d{{8}}-\d{{6}}-\d{{3}})?")

Why = Literal["named", "asked", "autosave", "hibernate", "idle", "preemption", "resize"]


class Save(BaseModel):
    """One save of a session.

    Attributes:
        name: What `Slice.load` takes. An automatic save's starts with `auto-`.
        at: When it was made, in seconds since 1970.
        size: Its bytes in the store.
        shape: The slice that it was made on, of which there were `slices`.
        step: Where the run was, in words. Empty if that is unknown.
        variables: The names in it. Those in `by_host` differ between hosts.
        left_out: The variables that could not be saved, with the reason for each.
        damage: Why it cannot be read, or None.

    Example:
        for save in tpu_slice.saves():
            print(save.name, save.size)
    """

    model_config = ConfigDict(defer_build=True)

    format: int = FORMAT
    id: str
    why: Why = "named"
    at: float = 0
    size: int = 0
    shape: str = ""
    slices: int = 1
    hosts: int = 0
    devices: int = 0
    python: str = ""
    jax: str = ""
    step: str = ""
    variables: list[str] = []
    by_host: list[str] = []
    left_out: dict[str, str] = {}
    meshes: list[dict[str, int]] = []  # those that span the slice
    others: list[str] = []  # the saves of a session that --fresh left asleep, which stay
    partly_loaded: str | None = None  # a save that holds more than was loaded, which stays too
    checksums: dict[str, str] = {}  # by file; arrays carry their own
    packages: list[str] = []
    package_sources: list[str] = []
    startup: dict[str, str | None] = {}  # such as XLA_FLAGS that a cell set
    guard: str = "agree"
    idle_s: float | None = None
    autosave_s: float | None = None
    env_names: list[str] = []
    damage: str | None = None

    @property
    def name(self) -> str:
        """What `Slice.load` takes."""
        return self.id.partition("@")[0]

    @property
    def is_automatic(self) -> bool:
        """Whether it goes when two newer ones have been made."""
        return "@" not in self.id


def save_name(typed: str) -> str:
    return read_name(typed, "a save", SaveError)


def new_save_name(typed: str) -> str:
    if _AUTOMATIC_NAME.fullmatch(name := save_name(typed)):
        raise SaveError(f"{name} is kept for automatic saves.", "Choose another name.")
    return name


def save_id(name: str | None, at: float) -> str:
    stamp = datetime.fromtimestamp(at, timezone.utc).strftime("%Y%m%d-%H%M%S-%f")[:-3]
    return f"{name}@{stamp}" if name else f"{AUTOMATIC}-{stamp}"


def age_order(save: Save) -> str:
    """From its id, which a damaged save has too."""
    return save.id[-len("20260101-000000-000") :]
