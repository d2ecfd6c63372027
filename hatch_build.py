"""Builds the JupyterLab extension into the wheel. Without Node, the rest still installs."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ExtensionHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root, "extension")
        built = source / "dist" / "package.json"
        inputs = [*source.glob("s*/*"), *Path(self.root).glob("tpunb/widgets/views/*")]
        if not built.exists() or any(p.stat().st_mtime > built.stat().st_mtime for p in inputs):
            self._build(source)
        if built.exists():
            build_data["shared_data"]["extension/dist"] = "share/jupyter/labextensions/tpunb"

    def _build(self, source: Path) -> None:
        if not (npm := shutil.which("npm")):
            self.app.display_warning("No Node, so no JupyterLab sidebar. The magics still work.")
            return
        try:
            for words in ("install --no-audit --no-fund --loglevel=error", "run build"):
                subprocess.run([npm, *words.split()], cwd=source, check=True)
        except subprocess.CalledProcessError as error:
            self.app.display_warning(f"The JupyterLab sidebar was not built: {error}")
