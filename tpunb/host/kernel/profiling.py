"""Runs a cell under JAX's profiler. An error or a Stop still ends the trace."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator

import jax

from tpunb.host.workspace import Workspace
from tpunb.protocol import PROFILE_FOLDER, PROFILED_CELL


@contextlib.contextmanager
def profiled(run: str) -> Iterator[None]:
    folder = Workspace.of_this_kernel().folder / PROFILE_FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it slows the cell, and crowds the devices out of the trace
    jax.profiler.start_trace(folder / "raw", profiler_options=options)
    try:
        with jax.profiler.TraceAnnotation(PROFILED_CELL):
            yield
    finally:
        jax.profiler.stop_trace()
        # XProf wants every host in one run's folder, and emulated hosts share a name.
        (shared := folder / "plugins" / "profile" / run).mkdir(parents=True)
        for suffix in ("xplane.pb", "trace.json.gz"):
            for file in folder.glob(f"raw/plugins/profile/*/*.{suffix}"):
                file.rename(shared / f"host-{jax.process_index()}.{suffix}")
