"""A driver's one kernel. It runs beside this process, so that it inherits the job's identity."""

from __future__ import annotations

from collections.abc import Mapping

from tpunb.driver.hosts import Host
from tpunb.driver.reserve import OnStage
from tpunb.errors import TpunbError
from tpunb.host.actor import HostActor
from tpunb.host.link import Link
from tpunb.host.startup import KernelPlan
from tpunb.protocol.messages import HostInfo

_ADDRESS = "127.0.0.1"


class HeadSeat:
    def __init__(self) -> None:
        self._actor = HostActor()
        self.links: list[Link] = []

    async def fill(self, on_stage: OnStage) -> None:
        self.links = [await Link.accept(await self._actor.invite(_ADDRESS))]

    async def start_kernels(self, env: Mapping[str, str], on_stage: OnStage) -> list[Host]:
        on_stage("Connecting to Ray", "")
        plan = KernelPlan(0, 1, ("", 0), _ADDRESS, 0, (), 0, 1, 0, 1, 1, dict(env))
        if isinstance(report := await self._actor.start_kernel(plan), TpunbError):
            raise report
        info = HostInfo(
            index=0,
            slice_index=0,
            slice_name="",
            worker_id=0,
            address=_ADDRESS,
            emulated=False,
            jax_version="",
            python_version=report.python_version,
            device_ids=[],
            chip_coords=[],
        )
        return [Host(info, self.links[0], sees_launches=False)]

    def dismiss(self) -> None:
        """Its actor lives as long as this process."""

    def last_request(self) -> float:
        return self._actor.last_request()
