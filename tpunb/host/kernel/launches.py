"""Tells the driver that a quiet cell is still launching programs, so that it is not idle."""

from __future__ import annotations

import threading
import time
from typing import Any

from tpunb.host.kernel import launch_hooks
from tpunb.host.kernel.outbox import Outbox

_REPORT_EVERY_S = 0.5


class LaunchCounter:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._count = 0
        self.visible = launch_hooks.install(self._on_launch)

    def start(self) -> None:
        threading.Thread(target=self._report, name="tpunb-launches", daemon=True).start()

    def _on_launch(self, _executable: Any) -> None:
        self._count += 1

    def _report(self) -> None:
        reported = self._count
        while True:
            time.sleep(_REPORT_EVERY_S)
            if self._count != reported:
                reported = self._count
                self._outbox.send("launched", reported)
