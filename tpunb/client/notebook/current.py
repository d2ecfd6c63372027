"""What the magics are using."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.errors import ReservationError

if TYPE_CHECKING:
    from tpunb.client.cluster import Cluster
    from tpunb.client.driver import Driver
    from tpunb.client.remote import Remote
    from tpunb.client.slice import Slice


@dataclass
class _InUse:
    cluster: Cluster | None = None
    slice: Slice | None = None
    driver: Driver | None = None


in_use = _InUse()


def current() -> Slice:
    """Gives Python code the slice that the magics are using.

    Returns:
        This notebook's `Slice`, from `%tpu_slice`.

    Raises:
        ReservationError: This notebook has reserved none.

    Example:
        tpunb.current().extend("1h")
    """
    if in_use.slice is None:
        raise ReservationError(
            "This notebook holds no slice.", "Reserve one, or reattach, with: %tpu_slice 4x4 v6e"
        )
    return in_use.slice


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
    return current_driver() if driver or (in_use.driver and not in_use.slice) else current()


def remotes_in_use() -> list[Remote]:
    return [remote for remote in (in_use.slice, in_use.driver) if remote and not remote.has_ended]
