"""What the magics are using."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.errors import ReservationError

if TYPE_CHECKING:
    from tpunb.client.cluster import Cluster
    from tpunb.client.slice import Slice


@dataclass
class _InUse:
    cluster: Cluster | None = None
    slice: Slice | None = None


in_use = _InUse()


def current() -> Slice:
    """The Slice that the magics are using."""
    if in_use.slice is None:
        raise ReservationError(
            "This notebook holds no slice.", "Reserve one, or reattach, with: %tpu_slice 4x4 v6e"
        )
    return in_use.slice
