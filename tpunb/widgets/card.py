"""A held slice as a card, with Restart and Release."""

from __future__ import annotations

import threading
from typing import Any

from tpunb.client.notebook import choices
from tpunb.client.notebook.current import in_use
from tpunb.client.notebook.overview import describe_slice
from tpunb.client.slice import Slice
from tpunb.client.stages import StageLog
from tpunb.errors import TpunbError
from tpunb.protocol.reports import describe_restored
from tpunb.widgets import assets
from tpunb.widgets.card_data import card_data, stages_data
from tpunb.widgets.live import LiveWidget, text_still


class SliceCard(LiveWidget):
    _esm = assets.module("card-widget.js")
    period_s = 2.0

    def __init__(self, held: Slice | None, **state: Any) -> None:
        self._held = held
        self._changing = threading.Lock()
        self._has_answered = False  # a click, with a message that a later cell outdates
        data = {"card": held and card_data(held), **state.pop("data", {})}
        super().__init__(data=data, **state)

    def poll(self) -> bool:
        if (held := self._held) is None:
            return False
        default = in_use.slice
        is_same_session = default and (default.cluster_name, default.name) == (
            held.cluster_name,
            held.name,
        )
        if default and is_same_session and held.has_ended:
            held = self._held = default  # it has woken
        card = card_data(held)
        if self._has_answered and card["state"] == "running":
            self._has_answered = False
            self.change(error=None, outcome=None)
        self.change(card=card)
        return card["state"] != "released" or card.get("shown_state") == "hibernated"

    def still(self) -> dict[str, str]:
        assert self._held is not None
        try:
            return text_still(describe_slice(self._held))
        except TpunbError as error:
            return text_still(str(error))

    def change(self, **parts: Any) -> None:
        with self._changing:
            before, self.data = self.data, {**self.data, **parts}
        if (before["card"] or {}).get("state") != (self.data["card"] or {}).get("state"):
            self.refresh_still()

    def act(self, action: str, details: dict[str, Any]) -> None:
        if action not in ("restart", "release") or (held := self._held) is None:
            return
        self.change(working=action, error=None, outcome=None)
        try:
            if action == "release":
                self.change(outcome=choices.release_slice(held).strip())
            else:
                log = StageLog(lambda stages: self.change(stages=stages_data(stages)))
                self.change(outcome=describe_restored(held.restart(on_stage=log)))
                self._has_answered = True
        except TpunbError as error:
            self.change(error=str(error))
        self.change(card=card_data(held), working=None, stages=[])
