"""The hibernated sessions in the sidebar, and their Wake and Delete."""

from __future__ import annotations

from typing import Any

from tpunb._util.units import format_duration, format_slices
from tpunb.client.cluster import Cluster
from tpunb.client.notebook.overview import describe_sleep
from tpunb.client.reserving import registry
from tpunb.client.saves import records
from tpunb.client.saves.records import SessionRecord
from tpunb.clusters.resolve import resolve_target
from tpunb.errors import TpunbError
from tpunb.protocol.saves import AUTOMATIC, Limits

Json = dict[str, Any]


class Sleepers:
    def __init__(self) -> None:
        self._known: dict[str, SessionRecord] = {}
        self.activity: dict[str, Json] = {}  # by session
        self.woken: dict[str, Json] = {}  # by job: how its wake went

    def look(self) -> None:
        found, every = [], records.unreleased()
        for target in {record.target for record in every}:
            try:
                found += Cluster(resolve_target(target)).hibernated()
            except TpunbError:
                found += [record for record in every if record.target == target and record.save]
        self._known = {record.key: record for record in found}

    def cards(self) -> list[Json]:
        return [
            {
                "id": key,
                "name": record.name,
                "cluster": record.target,
                "shape": format_slices(record.shape, record.slices),
                "saved": describe_sleep(record),
                "unsaved": record.unsaved,
                "limits": _limits_as_typed(record.limits),
                "env_names": record.save.env_names if record.save else [],
                **self.activity.get(key, {}),
            }
            for key, record in sorted(self._known.items())
        ]

    def find(self, key: str) -> SessionRecord | None:
        return self._known.get(key)

    def act(self, record: SessionRecord, action: str, limits: dict[str, str]) -> None:
        """`limits` has those that the user changed. An empty one is lifted."""
        outcome: Json = {}
        try:
            with Cluster(resolve_target(record.target)) as cluster:
                if action == "delete":
                    cluster.saves(record.name, delete=AUTOMATIC)
                else:
                    held = cluster.reserve(
                        record.shape,
                        slices=record.slices,
                        name=record.name,
                        price=limits.get("price") or None,
                        budget=_limit(limits.get("budget")),
                        max_time=_limit(limits.get("max_time")),
                        on_stage=lambda *_: None,
                    )
                    outcome = {"outcome": held.remark}
        except TpunbError as error:
            outcome = {"error": str(error)}
        self.activity[record.key] = outcome if "error" in outcome else {}
        if action == "wake" and (now := registry.find(record.target, record.name)):
            self.woken[now.job_id] = outcome
        self.look()


def _limits_as_typed(limits: Limits) -> dict[str, str]:
    return {
        "budget": f"{limits.budget:g}" if limits.budget else "",
        "max_time": format_duration(limits.max_s) if limits.max_s else "",
        "price": f"{limits.price:g}" if limits.price else "",
    }


def _limit(typed: str | None) -> str | None:
    return None if typed is None else typed.strip() or "off"
