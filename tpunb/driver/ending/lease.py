"""Judges how long a slice may stay held. Pure: the caller supplies the time."""

from __future__ import annotations

from dataclasses import dataclass

from tpunb._util.units import MAX_DURATION_S, format_duration
from tpunb.protocol import AWAY_S

DEFAULT_IDLE_S = 3600.0
FIRST_CONTACT_S = 60
WARNING_S = 300


@dataclass
class Lease:
    last_client: float  # when a client was last connected, or the driver's start
    asked: bool = False
    held_since: float | None = None
    is_unclaimed: bool = True  # no client has been connected since it was held
    last_activity: float = 0.0
    idle_limit_s: float = DEFAULT_IDLE_S
    is_limit_given: bool = False
    asked_limit_s: float | None = None
    has_warned: bool = False

    def note_client(self, now: float) -> None:
        self.last_client, self.is_unclaimed = now, self.held_since is None

    def ask_for(self, limit_s: float) -> None:
        """Asking for the same again leaves an extension in place."""
        if limit_s != self.asked_limit_s:
            self.idle_limit_s = self.asked_limit_s = limit_s
        self.is_limit_given = True

    def extend(self, by_s: float) -> None:
        self.idle_limit_s, self.is_limit_given = min(MAX_DURATION_S, self.idle_limit_s + by_s), True

    def idle_left_s(self, now: float) -> float:
        if self.held_since is None:
            return self.idle_limit_s
        return max(0.0, self.idle_limit_s - (now - max(self.held_since, self.last_activity)))

    def is_idle(self, now: float) -> bool:
        return self.held_since is not None and self.idle_left_s(now) == 0

    def warning(self, now: float) -> str | None:
        """Given once for each idle spell, shortly before its end."""
        left_s, had_warned = self.idle_left_s(now), self.has_warned
        self.has_warned = left_s <= min(WARNING_S, self.idle_limit_s / 3)
        if had_warned or not self.has_warned:
            return None
        return f"is idle, and will be released in {format_duration(left_s)}. Any cell keeps it."

    def expiry(self, now: float) -> str | None:
        """Why the slice must go now, if it must."""
        alone_s = now - self.last_client
        if not self.asked:
            return (
                f"nobody connected in {FIRST_CONTACT_S} s" if alone_s >= FIRST_CONTACT_S else None
            )
        # A slice that came while its holder was away is kept no longer than the place was.
        if alone_s >= AWAY_S and (self.held_since is None or self.is_unclaimed):
            return f"its holder was away for {format_duration(AWAY_S)} while reserving"
        if self.is_idle(now):
            return f"it was idle for {format_duration(self.idle_limit_s)}"
        return None
