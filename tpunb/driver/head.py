"""A driver's one kernel. It runs beside this process, so that it inherits the job's identity."""

from __future__ import annotations

from tpunb.driver.hosts import EnvOf, Host
from tpunb.driver.reserve import OnStage
from tpunb.errors import ReservationError, TpunbError
from tpunb.host.actor import HostActor
from tpunb.host.link import Link
from tpunb.host.startup import KernelPlan
from tpunb.protocol import versions
from tpunb.protocol.messages import HostInfo

_ADDRESS = "127.0.0.1"


class HeadSeat:
    def __init__(self) -> None:
        self._actor = HostActor()
        self.links: list[Link] = []

    async def fill(self, on_stage: OnStage) -> None:
        if "ipykernel" in (await self._actor.facts()).missing_modules:
            await self._install_ipykernel(on_stage)
        self.links = [await Link.accept(await self._actor.invite(_ADDRESS))]

    async def start_kernels(self, env_of: EnvOf, on_stage: OnStage) -> list[Host]:
        on_stage("Connecting to Ray", "")
        plan = KernelPlan(0, 1, ("", 0), _ADDRESS, 0, (), 0, 1, 0, 1, 1, env_of(0))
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
        return [Host(info, self.links[0], sees_launches=False, warnings=report.warnings)]

    def dismiss(self) -> None:
        """Its actor lives as long as this process."""

    def last_request(self) -> float:
        return self._actor.last_request()

    async def _install_ipykernel(self, on_stage: OnStage) -> None:
        """Not as the job's runtime env, which every worker of the job would then build too."""
        on_stage("Installing ipykernel", "an image with ipykernel skips this")
        try:
            pins = await self._actor.resolve_packages([versions.IPYKERNEL], {})
            await self._actor.stage_packages(pins, {})
        except TpunbError as error:
            raise ReservationError(
                "The head lacks ipykernel, and it could not be installed.",
                str(error),
                "Let the head reach a package index, or add ipykernel to its image.",
            ) from None
        await self._actor.commit_packages()
