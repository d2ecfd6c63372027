"""A host's folder for one slice. It outlives each kernel, and goes with the slice.

While it holds a snapshot it outlives its actor too, for the next one to take over.
"""

from __future__ import annotations

import importlib
import json
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path
from typing import Any

from tpunb._util.sweeper import KEEP_FILE, OWNER_FILE

FOLDER_VARIABLE = "TPUNB_HOST_FOLDER"
_sites: set[Path] = set()


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.work = self.folder / "work"  # where cells run, and synced files land
        self.snapshot_on_disk = self.folder / "snapshot"
        # A pod's disk is smaller than its chips' memory, and its own memory is larger.
        self.snapshot_in_memory = Path("/dev/shm", self.folder.name)
        self.packages = self.folder / "packages"  # a numbered folder for each install
        self.activity = self.folder / "activity"  # touched by each Serve request
        self._synced = self.folder / "synced.json"

    @classmethod
    def claim(cls, owner: str, earlier: str | None = None) -> Workspace:
        is_kept = earlier and Path(earlier, KEEP_FILE).exists()
        workspace = cls(
            Path(earlier if earlier and is_kept else tempfile.mkdtemp("", "tpunb-host-"))
        )
        (workspace.folder / OWNER_FILE).write_text(owner)
        workspace.work.mkdir(exist_ok=True)
        return workspace

    def keep_snapshot(self) -> None:
        (self.folder / KEEP_FILE).touch()

    def discard_snapshot(self) -> None:
        (self.folder / KEEP_FILE).unlink(missing_ok=True)
        for folder in (self.snapshot_in_memory, self.snapshot_on_disk):
            shutil.rmtree(folder, ignore_errors=True)

    def last_served(self) -> float:
        return self.activity.stat().st_mtime if self.activity.exists() else 0

    @classmethod
    def of_this_kernel(cls) -> Workspace:
        return cls(Path(os.environ[FOLDER_VARIABLE]))

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        """`env`, with the installed packages first on its paths."""
        layers = self.layers()
        paths = {"PYTHONPATH": layers, "PATH": [layer / "bin" for layer in layers]}
        joined = {
            n: os.pathsep.join(filter(None, [*map(str, p), env.get(n)])) for n, p in paths.items()
        }
        return {**env, **joined, FOLDER_VARIABLE: str(self.folder)}

    def layers(self) -> list[Path]:
        """Newest first, so that a later install overrides an earlier one."""
        return sorted(self.packages.glob("[0-9]*"), key=lambda layer: -int(layer.name))

    def synced(self) -> dict[str, Any]:
        return dict(json.loads(self._synced.read_text())) if self._synced.exists() else {}

    def note_synced(self, source: str, state: dict[str, Any]) -> None:
        self._synced.write_text(json.dumps({**self.synced(), source: state}))

    def extend_path(self) -> None:
        """In a kernel: makes what has been synced or installed importable."""
        roots = [self.work / state["import_root"] for state in self.synced().values()]
        for folder in map(str, [*reversed(self.layers()), *roots]):
            if folder not in sys.path:
                sys.path.insert(0, folder)
        for layer in set(self.layers()) - _sites:
            _sites.add(layer)
            site.addsitedir(str(layer))  # an editable project is found through a .pth file
        for folder in (str(layer / "bin") for layer in reversed(self.layers())):
            if folder not in os.get_exec_path():
                os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
        importlib.invalidate_caches()
