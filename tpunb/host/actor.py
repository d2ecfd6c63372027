"""The Ray actor on each host. It outlives its kernel, so it can report a crash and start anew."""

from __future__ import annotations

import asyncio
import importlib.metadata
import importlib.util
import os
import shutil
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpunb.errors import TpunbError
from tpunb.host import chip_files
from tpunb.host.link import Invitation, LinkServer
from tpunb.host.metrics.sampler import Sampler, sources_for
from tpunb.host.metrics.source import HostChips
from tpunb.host.output import Events
from tpunb.host.packages import Installer
from tpunb.host.process import KernelProcess
from tpunb.host.startup import DeviceReport, KernelPlan, check_devices, is_emulated
from tpunb.host.workspace import Workspace
from tpunb.protocol.metrics import Reading
from tpunb.sweeper import Sweeper, new_mark


@dataclass(frozen=True)
class HostFacts:
    emulated: bool
    missing_modules: list[str]
    jax_version: str | None = None


class HostActor:
    """Ray carries `facts`, `invite`, `stay` and `start_kernel`. The rest come over the link."""

    def __init__(self) -> None:
        self._emulated = is_emulated(os.environ)
        self._kernel: KernelProcess | None = None
        self._sampler: Sampler | None = None
        # Cells' files and the snapshot outlive a kernel, and go with the actor however it ends.
        self._workspace = Workspace(Path(tempfile.mkdtemp(prefix="tpunb-host-")))
        self._workspace.work.mkdir()
        self._sweeper = Sweeper(
            new_mark(), str(self._workspace.folder), str(self._workspace.snapshot_in_memory)
        )
        self._installer = Installer(self._workspace)
        self._link = LinkServer(self)

    async def facts(self) -> HostFacts:
        needed = ["jax", "ipykernel"] + ([] if self._emulated else ["libtpu"])
        missing = [name for name in needed if importlib.util.find_spec(name) is None]
        version = None if "jax" in missing else importlib.metadata.version("jax")
        return HostFacts(self._emulated, missing, version)

    async def invite(self, address: str) -> Invitation:
        return await self._link.invite(address)

    async def stay(self) -> None:
        """Never returns, so that the call fails when this actor is gone."""
        await asyncio.Event().wait()

    async def free_port(self, address: str) -> int:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            return int(probe.getsockname()[1])

    async def start_kernel(self, plan: KernelPlan) -> DeviceReport | TpunbError:
        """Returns its error, which Ray would otherwise wrap in its own frames."""
        try:
            if not self._emulated and not plan.is_ray_driver:
                await asyncio.to_thread(chip_files.wait_until_free, chip_files.tpu_device_files())
            self._kernel = KernelProcess(plan, self._workspace)
            report = await self._kernel.started()
            if plan.is_ray_driver:
                return report
            check_devices(plan, report, self._emulated)
        except TpunbError as error:
            return error
        chips = HostChips(plan.local_devices // plan.devices_per_chip, plan.devices_per_chip)
        self._sampler = Sampler(sources_for(chips, self._kernel, os.environ))
        return report

    def last_request(self) -> float:
        marker = self._workspace.activity
        return marker.stat().st_mtime if marker.exists() else 0

    async def adopt_working_dir(self) -> None:
        """For a batch job, whose files Ray has put in this process's folder."""
        ours = shutil.ignore_patterns("tpunb", ".tpunb-*")
        shutil.copytree(Path.cwd(), self._workspace.work, ignore=ours, dirs_exist_ok=True)

    async def sample(self) -> Reading | str:
        return self._sampler.sample() if self._sampler else "the kernel is starting"

    async def stop_kernel(self) -> None:
        if sampler := self._sampler:
            self._sampler = None
            await sampler.close()
        if self._kernel:
            await self._kernel.stop()

    async def execute(self, code: str, cell: dict[str, Any], wait_s: float) -> Events:
        """Starts a cell and returns its first events, so that a short cell costs one call."""
        self._running.side.tell("execute", code, cell)
        return await self.events(wait_s)

    async def ask(self, verb: str, *arguments: Any) -> Any:
        """Call the kernel's side thread, which answers while a cell runs or hangs."""
        return await self._running.side.ask(verb, *arguments)

    async def stack(self) -> str:
        return await self._running.stack()

    async def libtpu_errors(self) -> str:
        return self._running.libtpu_errors()

    async def resolve_packages(self, arguments: list[str], env: dict[str, str]) -> Any:
        return await self._installer.resolve(arguments, {**os.environ, **env})

    async def stage_packages(self, arguments: list[str], env: dict[str, str]) -> Any:
        return await self._installer.stage(arguments, {**os.environ, **env})

    async def commit_packages(self) -> list[str]:
        return self._installer.commit()

    async def abandon_packages(self) -> None:
        await self._installer.abandon()

    async def events(self, wait_s: float) -> Events:
        return await self._running.output.take(wait_s)

    @property
    def _running(self) -> KernelProcess:
        assert self._kernel is not None, "the driver starts a kernel first"
        return self._kernel
