"""The notebook side's log, and the report that gathers it with the driver's and the hosts'."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
import logging.handlers
import platform
from pathlib import Path

import tpunb
from tpunb import settings
from tpunb._util import logs
from tpunb.client.reserving import job, registry
from tpunb.client.reserving.names import slice_name
from tpunb.client.reserving.registry import SliceRecord
from tpunb.clusters.resolve import resolve_target
from tpunb.errors import TpunbError
from tpunb.protocol import wire

_PACKAGES = ("ray", "jax", "ipython", "ipykernel", "jupyterlab", "aiohttp")
_FILE_BYTES = 1 << 20
_SHOWN_LINES = 500
_ANSWER_S = 20


def notebook_log() -> logging.Logger:
    return _logger_writing_to(settings.state_dir() / "notebook.log")


def gather_logs(name: str | None) -> str:
    """Of the slices that this user holds, or last held, as `name`. None takes every name."""
    wanted = name and slice_name(name)
    records = [record for record in registry.all_records() if wanted in (None, record.name)]
    logs.hide(record.secret for record in records)
    versions = [
        f"{found.name} {found.version}"
        for package in _PACKAGES
        for found in list(importlib.metadata.distributions(name=package))[:1]
    ]
    paths = sorted(settings.state_dir().glob("notebook.log*"), reverse=True)
    lines = [line for path in paths for line in path.read_text("utf-8", "replace").splitlines()]
    parts = [
        f"tpunb {tpunb.__version__}, wire {wire.VERSION}, Python {platform.python_version()}, "
        f"{platform.platform()}\n{', '.join(versions)}",
        "\n".join(["== Notebook ==", *lines[-_SHOWN_LINES:]]),
        *map(_cluster_side, records),
    ]
    if not records:
        parts.append(f"You hold no slice{f' as {wanted}' if wanted else ''}, so there is no more.")
    return logs.without_secrets("\n\n".join(parts))


def _cluster_side(record: SliceRecord) -> str:
    import requests

    parts = [f"==== {record.name}: {record.shape or 'Ray driver'} on {record.target} ===="]
    try:
        target = resolve_target(record.target)
        if api := target.api():  # it outlives the driver, and has its warnings
            job_log = api.logs(record.job_id).splitlines()[-_SHOWN_LINES:]
            parts.append("\n".join([f"== Ray job {record.job_id} ==", *job_log]))
        url = job.find_driver(target, record, lambda: None)
        with requests.Session() as session:
            session.trust_env = False
            url += wire.channel_path(record.job_id, wire.LOGS)
            answer = session.get(url, headers=wire.headers(record.secret), timeout=_ANSWER_S)
        answer.raise_for_status()
        parts.append(answer.content.decode(errors="replace"))
    except (TpunbError, requests.RequestException) as error:
        parts.append(f"The driver gave no log. {error}")
    return "\n\n".join(parts)


@functools.cache
def _logger_writing_to(path: Path) -> logging.Logger:
    logger = logging.getLogger("tpunb.client")
    for earlier in logger.handlers:
        earlier.close()
    logger.handlers.clear()
    handler = logging.handlers.RotatingFileHandler(
        path, "a", _FILE_BYTES, 1, "utf-8", True, "replace"
    )
    logs.send_to(logger.name, handler)
    return logger
