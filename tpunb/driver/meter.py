"""Counts what a slice costs, and judges its budget and time limit. Pure."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tpunb._util.units import format_duration
from tpunb.hardware.prices import format_dollars
from tpunb.protocol import messages as m

_WARNING_S = 600


@dataclass
class Meter:
    chips: int = 0
    price: float | None = None
    is_price_given: bool = False
    budget: float | None = None
    max_s: float | None = None
    held_s: float = 0
    idle_s: float = 0
    has_warned: bool = False

    def agree(self, terms: m.Terms) -> None:
        if terms.is_price_given or self.price is None:
            self.price, self.is_price_given = terms.price, terms.is_price_given
        self.budget = self.budget if terms.budget is None else terms.budget or None
        self.max_s = self.max_s if terms.max_s is None else terms.max_s or None

    def advance(self, held_s: float, is_idle: bool) -> None:
        self.idle_s += (held_s - self.held_s) * is_idle
        self.held_s = held_s

    def news(self) -> str | None:
        """The warning, once for each limit."""
        had_warned, self.has_warned = self.has_warned, bool(warning := self._warning())
        return None if had_warned else warning

    def expiry(self) -> str | None:
        """Why the slice must go now, if it must."""
        limit_s, limit = self._nearest_limit()
        return f"it reached its {limit}" if self.held_s >= limit_s else None

    def describe(self) -> m.Spending:
        return m.Spending(
            idle_s=self.idle_s,
            price=self.price,
            is_price_given=self.is_price_given,
            budget=self.budget,
            max_s=self.max_s,
            warning=self._warning(),
        )

    def _warning(self) -> str | None:
        limit_s, limit = self._nearest_limit()
        if (left_s := limit_s - self.held_s) > min(_WARNING_S, limit_s / 5):
            return None
        return f"reaches its {limit} in {format_duration(max(0, left_s))}, and then stops."

    def _nearest_limit(self) -> tuple[float, str]:
        limits = [(math.inf, "")]
        if self.max_s:
            limits.append((self.max_s, f"time limit of {format_duration(self.max_s)}"))
        if self.budget and self.price and self.chips:
            lasts_s = 3600 * self.budget / (self.price * self.chips)
            limits.append((lasts_s, f"budget of {format_dollars(self.budget)}"))
        return min(limits)
