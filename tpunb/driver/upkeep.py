"""Watches the lease and the meter: what counts as activity, and when to warn or to go."""

from __future__ import annotations

import time
from collections.abc import Callable

from tpunb.driver.ending import Ending
from tpunb.driver.hosts.kernels import Kernels
from tpunb.driver.hosts.pool import TICK_S
from tpunb.driver.lease import Lease
from tpunb.driver.meter import Meter
from tpunb.driver.saves.requests import SaveRequests
from tpunb.driver.state import State

_QUIET_CELL_S, _QUIET_S = 60, 1  # after which time counts as idle, in a cell and outside one


class Upkeep:
    def __init__(
        self,
        kernels: Kernels,
        saves: SaveRequests,
        lease: Lease,
        ending: Ending,
        notify: Callable[[str], None],
    ) -> None:
        self._kernels, self._saves, self._keeper = kernels, saves, saves.keeper
        self._lease, self._ending, self._notify = lease, ending, notify
        self.meter = Meter()

    def tick(self, has_client: bool) -> None:
        now, lease, kernels = time.monotonic(), self._lease, self._kernels
        if has_client:
            lease.note_client(now)
        # Where launches cannot be seen, a running cell counts as activity.
        blind = kernels.runner.cell and not all(
            h.report.sees_launches for h in kernels.hosts.by_index
        )
        was_asked = time.time() - kernels.hosts.actors.last_served() < 4 * TICK_S
        if (
            was_asked
            or blind
            or State.RESTARTING in kernels.gate
            or State.INSTALLING in kernels.gate
        ):
            self.note_activity()
        if self._saves.is_busy:
            self.note_use()
        self._keep_meter(now)
        self._warn(lease.warning(now))
        if reason := lease.expiry(now):
            is_saved = self._keeper.store and lease.is_idle(now)
            (self._ending.when_idle if is_saved else self._ending.at_once)(reason)

    def note_use(self) -> None:
        """A user is back, so a hibernation that has begun is called off."""
        self._lease.last_activity, self._lease.has_warned = time.monotonic(), False
        self._ending.call_off()

    def note_activity(self) -> None:
        self._keeper.note_change()
        self.note_use()

    def note_hosts_activity(self) -> None:
        # Pickling can print or launch, and saves must not keep a slice alive.
        is_saving = self._keeper.was_just_saving and not self._kernels.runner.cell
        if not (self._ending.hibernating or is_saving):
            self.note_activity()

    def _keep_meter(self, now: float) -> None:
        if self._lease.held_since is None:
            return
        quiet_s = _QUIET_CELL_S if self._kernels.runner.cell else _QUIET_S
        self.meter.advance(now - self._lease.held_since, now - self._lease.last_activity > quiet_s)
        if reason := self.meter.expiry():
            self._ending.at_limit(reason)
        else:
            self._warn(self.meter.news())

    def _warn(self, warning: str | None) -> None:
        if warning:
            self._notify(warning + " Its variables are saved first." * bool(self._keeper.store))
