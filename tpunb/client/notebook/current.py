"""What the magics are using."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.client.notebook.advice import directed_at
from tpunb.errors import ReservationError, TpunbError

if TYPE_CHECKING:
    from tpunb.client.cluster import Cluster
    from tpunb.client.driver import Driver
    from tpunb.client.remote import Remote
    from tpunb.client.results import Collector
    from tpunb.client.slice import Slice


@dataclass
class _InUse:
    cluster: Cluster | None = None
    slice: Slice | None = None
    driver: Driver | None = None
    # The last %tpu_connect's failure. Until one succeeds, nothing falls back to another cluster.
    failed_connect: tuple[str, TpunbError] | None = None
    connecting: object = None  # the latest attempt, which alone counts
    show: str | None = None  # the hosts that %tpu_show chose
    output: Collector | None = None  # of the latest slice cell
    found_again: Slice | None = None  # reattached with no %tpu_slice


in_use = _InUse()
reserving = threading.RLock()  # held while the default slice is reserved, perhaps by the picker
# While a magic with --on runs. Other threads, such as a widget's, still see the default.
directed: ContextVar[Slice | None] = ContextVar("directed", default=None)


def current() -> Slice:
    """Gives Python code the slice that the magics are using.

    Returns:
        This notebook's `Slice`, from `%tpu_slice`. After a restart of its kernel, it reattaches.

    Raises:
        ReservationError: This notebook has reserved none.

    Example:
        tpunb.current().extend("1h")
    """
    if held := directed.get():
        return held
    from tpunb.client.notebook.reattaching import default_slice, no_slice_error

    if not (held := default_slice()):
        raise no_slice_error()
    return held


def current_driver() -> Driver:
    """Gives Python code the driver that `%%tpu_driver` is using.

    Returns:
        This notebook's `Driver`.

    Raises:
        ReservationError: This notebook has started none.

    Example:
        tpunb.current_driver().url("model")
    """
    if in_use.driver is None:
        raise ReservationError("This notebook has no driver.", "A %%tpu_driver cell starts one.")
    return in_use.driver


def current_remote(driver: bool = False) -> Remote:
    """The slice, unless the driver is asked for or is all there is."""
    if driver and directed.get():
        raise TpunbError("Choose --on or --driver.")
    return current_driver() if driver or (in_use.driver and not slice_if_any()) else current()


def slice_if_any() -> Slice | None:
    return directed.get() or in_use.slice


def worded_for(remote: Remote | None, message: str | BaseException) -> str:
    """With advice that acts on that slice, even if it is not the default."""
    if remote is None or remote.flag or (in_use.slice and in_use.slice.name == remote.name):
        return str(message)
    return directed_at(remote.name, message)


def remotes_in_use() -> list[Remote]:
    remotes = [directed.get()] if directed.get() else [in_use.slice, in_use.driver]
    return [remote for remote in remotes if remote and not remote.has_ended]
