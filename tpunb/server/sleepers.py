"""The hibernated sessions in the sidebar, and their Wake and Delete."""

from __future__ import annotations

from typing import Any

from tpunb._util.units import format_slices
from tpunb.client.cluster import Cluster
from tpunb.client.notebook.overview import describe_sleep
from tpunb.client.reserving import registry
from tpunb.client.saves import records
from tpunb.client.saves.records import SessionRecord
from tpunb.clusters.resolve import resolve_target
from tpunb.errors import TpunbError
from tpunb.protocol.saves import AUTOMATIC

Json = dict[str, Any]


class Sleepers:
    def __init__(self) -> None:
        self._known: dict[str, SessionRecord] = {}
        self.activity: dict[str, Json] = {}  # by session
        self.woken: dict[str, Json] = {}  # by job: how its wake went

    def look(self) -> None:
        found, every = [], records.all_records()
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
                **self.activity.get(key, {}),
            }
            for key, record in sorted(self._known.items())
        ]

    def find(self, key: str) -> SessionRecord | None:
        return self._known.get(key)

    def act(self, record: SessionRecord, action: str) -> None:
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
                        on_stage=lambda *_: None,
                    )
                    outcome = {"outcome": held.remark}
        except TpunbError as error:
            outcome = {"error": str(error)}
        self.activity[record.key] = outcome if "error" in outcome else {}
        if action == "wake" and (now := registry.find(record.target, record.name)):
            self.woken[now.job_id] = outcome
        self.look()
