"""Bare `%tpu_connect`: the known clusters, and a click to connect."""

from __future__ import annotations

import dataclasses
from typing import Any

from tpunb.client import notebook
from tpunb.client.current import in_use
from tpunb.client.targets import known_targets
from tpunb.errors import TpunbError
from tpunb.widgets import assets
from tpunb.widgets.live import LiveWidget


class Connector(LiveWidget):
    _esm = assets.module("connector-widget.js")

    def __init__(self) -> None:
        targets = known_targets()
        rows = [dataclasses.asdict(target) for target in targets]
        super().__init__(data={"targets": rows, "current": _current()})
        self.text = "\n".join(f"%tpu_connect {t.name}    # {t.about}" for t in targets)

    def poll(self) -> bool:
        return False

    def act(self, action: str, details: dict[str, Any]) -> None:
        if action != "connect":
            return
        settled = {"targets": self.data["targets"]}
        self.data = {**settled, "working": details["target"]}
        try:
            outcome = notebook.switch_cluster(details["target"])
            self.data = {**settled, "current": _current(), "outcome": outcome}
        except TpunbError as error:
            self.data = {**settled, "error": str(error)}


def _current() -> str | None:
    return in_use.cluster.name if in_use.cluster else None
