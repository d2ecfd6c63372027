"""Installs packages into the slice's own folder. Ray's pip environments are shared between jobs."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tpunb.errors import TpunbError
from tpunb.host.workspace import Workspace
from tpunb.protocol import host_calls as calls

_QUIET = ("--disable-pip-version-check", "--no-input", "--progress-bar=off", "--quiet")
_REASON_LINES = 15
_WORK = "<work>"  # in a synced project's address, since each host has its own folder


class Installer:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._staging = workspace.packages / "staging"
        self._pip: asyncio.subprocess.Process | None = None

    async def resolve(self, call: calls.ResolvePackages) -> list[str]:
        """Exact versions of what is missing. With --target alone, pip would reinstall JAX too."""
        report = self._workspace.folder / "pip-report.json"
        await self._run(["--dry-run", f"--report={report}", *call.arguments], call.env)
        pins = map(_pin, json.loads(report.read_text(encoding="utf-8"))["install"])
        return [pin.replace(self._workspace.work.as_uri(), _WORK) for pin in pins]

    async def stage(self, call: calls.StagePackages) -> None:
        await self.abandon(calls.AbandonPackages())
        await self._run(["--no-deps", f"--target={self._staging}", *call.arguments], call.env)

    async def commit(self, call: calls.CommitPackages) -> list[str]:
        layer = self._workspace.packages / str(len(self._workspace.layers()))
        self._staging.rename(layer)
        return sorted(
            {path.name.partition(".")[0] for path in layer.iterdir() if "-" not in path.name}
        )

    async def abandon(self, call: calls.AbandonPackages) -> None:
        if self._pip and self._pip.returncode is None:
            self._pip.kill()
            await self._pip.wait()
        shutil.rmtree(self._staging, ignore_errors=True)

    async def _run(self, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        arguments = [word.replace(_WORK, self._workspace.work.as_uri()) for word in arguments]
        pip = self._pip = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "pip", "install", *_QUIET, *arguments),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            cwd=self._workspace.work,
            env=self._workspace.environment({**os.environ, **env}),
        )
        said = (await pip.communicate())[0].decode(errors="replace")
        if pip.returncode:
            lines = said.replace(str(self._workspace.work), ".").strip().splitlines()
            raise TpunbError("pip failed.", *lines[-_REASON_LINES:])


def _pin(item: Mapping[str, Any]) -> str:
    name, source = item["metadata"]["name"], item["download_info"]
    if not item["is_direct"]:
        return f"{name}=={item['metadata']['version']}"
    url = source["url"]
    if vcs := source.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{name} @ {url}" + (
        f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    )
