"""One compile, in a child process that contacts nothing."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpunb.errors import TpunbError
from tpunb.hardware.layout import HOST_BLOCKS
from tpunb.hardware.shapes import Shape

_COMPILE_ONLY = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclass
class Attempt:
    """Sizes are bytes on one device, and None where the compiler gave none."""

    shape: Shape
    verdict: str  # "fits", "out of HBM", "does not divide" or "error"
    detail: str = ""
    limit: int | None = None
    peak: int | None = None
    arguments: int | None = None
    temporaries: int | None = None
    donatable: int = 0
    replicated: Sequence[tuple[str, int]] = field(default=())


def check_compiler() -> None:
    if importlib.util.find_spec("libtpu") is None:
        raise TpunbError(
            "%%tpu_fit needs libtpu, which holds the TPU compiler.",
            'Install it with: pip install "tpunb[tpu]"',
            "It is for Linux on x86-64, takes 680 MB, and comes under Google Cloud's terms.",
        )


def compile_for(shape: Shape, source: str, tick: Callable[[], None]) -> Attempt:
    options: dict[str, Any] = {"chips_per_host_bounds": HOST_BLOCKS[shape.chips_per_host]}
    if shape.chip.name == "v4":
        options["chip_config_name"] = "megacore"  # as it is rented; otherwise a chip is two devices
    name = "tpu7x" if shape.chip.name == "v7x" else shape.chip.name
    request = {
        "topology": f"{name}:{shape.topology}",
        "options": options,
        "source": source,
        "path": sys.path,
    }
    with tempfile.TemporaryDirectory(prefix="tpunb-fit-") as folder:
        asked, answered, log = (Path(folder, part) for part in ("request", "result", "log"))
        asked.write_text(json.dumps(request, default=str), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "tpunb.fit_child", str(asked), str(answered)]
        env = {**os.environ, **_COMPILE_ONLY, "TPU_LOG_DIR": folder}
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            ) as child,
        ):
            try:
                while _is_running(child):
                    tick()
            finally:
                child.kill()
        if answered.exists():
            return Attempt(shape, **json.loads(answered.read_text(encoding="utf-8")))
        last = "\n".join(log.read_text(errors="replace").splitlines()[-6:])
        return Attempt(
            shape, "error", f"The compiler ended with status {child.returncode}.\n{last}"
        )


def _is_running(child: subprocess.Popen[bytes]) -> bool:
    try:
        child.wait(0.25)
    except subprocess.TimeoutExpired:
        return True
    return False
