"""What a cluster can give of each shape, now or by growing. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from tpunb.clusters.target import Growth
from tpunb.hardware.inventory import ClusterSlice
from tpunb.hardware.shapes import Shape


@dataclass
class Offer:
    shape: Shape
    chips_per_host: int
    live: int = 0  # up, or starting
    free: int = 0
    addable: int = 0
    holders: list[str] = field(default_factory=list)


def find_offers(slices: Iterable[ClusterSlice], growth: Iterable[Growth]) -> list[Offer]:
    offers: dict[Shape, Offer] = {}
    for found in slices:
        offer = offers.setdefault(found.shape, Offer(found.shape, found.chips_per_host))
        offer.live += 1
        offer.free += found.free
        offer.holders += [holder for holder in found.holders if holder not in offer.holders]
    asked_for: Counter[Shape] = Counter()
    for room in growth:
        offers.setdefault(room.shape, Offer(room.shape, room.chips_per_host)).addable += room.slices
        asked_for[room.shape] += room.asked_for
    for shape, count in asked_for.items():
        offers[shape].live = max(offers[shape].live, count)
    return sorted(offers.values(), key=lambda offer: (offer.shape.chip.name, offer.shape.chips))
