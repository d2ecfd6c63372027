"""Bare `%tpu_slice`: choose a shape by sight and reserve it. It then shows the slice's card."""

from __future__ import annotations

import threading
from typing import Any

import traitlets

from tpunb.client.notebook import choices
from tpunb.client.notebook.current import in_use
from tpunb.client.notebook.lines import SLICE
from tpunb.client.reserving.names import slice_name
from tpunb.client.stages import StageLog, TimedStage
from tpunb.errors import TpunbError
from tpunb.fit import result
from tpunb.widgets import assets
from tpunb.widgets.card import SliceCard
from tpunb.widgets.card_data import card_data, stages_data
from tpunb.widgets.live import text_still
from tpunb.widgets.picker_data import catalog_data, cluster_data

_TICKS_PER_LOOK = 3  # listing a cluster's nodes costs its dashboard more than a slice's status


class Picker(SliceCard):
    _esm = assets.module("picker-widget.js")
    catalog = traitlets.Dict().tag(sync=True)

    def __init__(self, slices: int, options: dict[str, Any], typed_options: str) -> None:
        self._cluster, self._options = choices.cluster_in_use(), options
        self._cancelled, self._reserving = threading.Event(), threading.Lock()
        self._ticks, self._adds = 0, options["add"]
        self._name = options["name"] and slice_name(options["name"])
        data = {
            "cluster": self._cluster_data(),
            "slices": slices,
            "options": typed_options,
        }
        # A held slice's own line has its name.
        data["held_options"] = SLICE.unparse(options, leave_out="name")
        super().__init__(
            None if self._adds or self._name else choices.held_slice(),
            data={**data, "fit": _verdicts()},
            catalog=catalog_data(),
        )

    def still(self) -> dict[str, str]:
        if self._held:
            return super().still()
        return text_still("The slice picker needs a running notebook. Or type: %tpu_slice 4x4 v6e")

    def _cluster_data(self) -> dict[str, Any]:
        return cluster_data(self._cluster, self._options["price"])

    def poll(self) -> bool:
        # A %tpu_slice line can reserve one while this is open.
        typed = None if self._adds else in_use.slice
        if (
            typed
            and typed is not self._held
            and self._name in (None, typed.name)
            and not typed.has_ended
            and not self._reserving.locked()
        ):
            self._held = typed
            self.change(error=None, outcome=None, card=card_data(typed), is_typed=True)
        if (held := self._held) and not super().poll() and self._held is held:
            self._held = None
        self._ticks += 1
        if self._ticks % _TICKS_PER_LOOK == 0:
            self.change(cluster=self._cluster_data(), fit=_verdicts())
        return True

    def act(self, action: str, details: dict[str, Any]) -> None:
        if action == "cancel":
            self._cancelled.set()
            if self._reserving.locked():
                self.change(outcome="Stopping…")
        elif action == "reserve" and self._reserving.acquire(blocking=False):
            try:
                self._reserve(details["shape"], details["slices"])
            finally:
                self._reserving.release()
        else:
            super().act(action, details)
        if action in ("reserve", "release"):
            self.change(cluster=self._cluster_data())

    def _reserve(self, shape: str, slices: int) -> None:
        def on_change(stages: list[TimedStage]) -> None:
            if self._cancelled.is_set():
                raise KeyboardInterrupt
            self.change(stages=stages_data(stages))

        self._cancelled.clear()
        self._held = None
        self.change(
            working="reserve", stages=[], error=None, outcome=None, card=None, is_typed=False
        )
        try:
            if (now := choices.cluster_in_use().name) != self._cluster.name:
                raise TpunbError(
                    f"This picker shows {self._cluster.name}, but the notebook now uses {now}.",
                    "Run %tpu_slice again.",
                )
            on_stage = StageLog(on_change)
            options = {name: value for name, value in self._options.items() if name != "add"}
            reserve = choices.add if self._adds else choices.reserve
            held = self._held = reserve(shape, slices=slices, on_stage=on_stage, **options)
            self.change(card=card_data(held), outcome=held.remark)
        except TpunbError as error:
            self.change(error=f"{type(error).__name__}: {error}")
        except KeyboardInterrupt as stop:
            self.change(outcome=str(stop))
        finally:
            self.change(working=None, stages=[])


def _verdicts() -> dict[str, str]:
    """Only for the shapes that the last %%tpu_fit tried: a larger one may not divide."""
    return {str(attempt.shape): attempt.verdict for attempt in result.latest.attempts}
