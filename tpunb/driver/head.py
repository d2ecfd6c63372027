"""A driver's one kernel. It runs beside this process, so that it inherits the job's identity."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from tpunb.driver.hosts import Host, Hosts
from tpunb.driver.reserve import OnStage
from tpunb.errors import TpunbError
from tpunb.host.actor import HostActor
from tpunb.host.startup import KernelPlan
from tpunb.protocol.messages import HostInfo


class _InProcess:
    """A HostActor, called as if it were a Ray actor."""

    def __init__(self, actor: HostActor) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._actor, name)
        return SimpleNamespace(remote=lambda *arguments: asyncio.ensure_future(method(*arguments)))


class HeadHost(Hosts):
    _actor: HostActor | None = None

    async def seat(self, on_stage: OnStage) -> bool:
        if self._actor:
            return False
        self._actor = HostActor()
        info = HostInfo(
            index=0,
            slice_index=0,
            slice_name="",
            worker_id=0,
            address="127.0.0.1",
            emulated=False,
            jax_version="",
            device_ids=[],
            chip_coords=[],
        )
        self.by_index = [Host(info, _InProcess(self._actor), sees_launches=False)]
        return True

    async def start(self, env: Mapping[str, str], on_stage: OnStage) -> None:
        on_stage("Connecting to Ray", "")
        assert self._actor is not None
        plan = KernelPlan(0, 1, ("", 0), "127.0.0.1", 0, (), 0, 1, 0, 1, 1, dict(env))
        if isinstance(report := await self._actor.start_kernel(plan), TpunbError):
            raise report
        info = self.by_index[0].info.model_copy(update={"python_version": report.python_version})
        self.by_index = [Host(info, _InProcess(self._actor), sees_launches=False)]
        self._start_reader(self._pump(self.by_index[0]))

    async def stop(self) -> None:
        for reader in self._readers:
            reader.cancel()
        if self._actor:
            await self._actor.stop_kernel()

    def last_request(self) -> float:
        return self._actor.last_request() if self._actor else 0

    @property
    def _has_numbers(self) -> bool:
        return True
