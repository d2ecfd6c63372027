"""Short jobs on the head. The store is the cluster's, and this machine may have no way to it."""

from __future__ import annotations

import secrets
import shlex
from typing import Protocol, TypeVar, cast

from pydantic import BaseModel

from tpunb.client.reserving import job
from tpunb.clusters.target import Target
from tpunb.errors import ClusterError, error_named
from tpunb.protocol import messages as m
from tpunb.protocol import versions
from tpunb.store.query import ANSWER, LACKS_TENSORSTORE

_JOB_S = 700  # Ray gives a runtime env's installs 600 s

R = TypeVar("R", covariant=True)


class Question(Protocol[R]):
    """A model whose module, run as a job, prints its answer."""

    def answer(self) -> R: ...


def ask_head(target: Target, question: Question[R]) -> R:
    if target.is_this_machine:
        return question.answer()
    answer = run_on_head(target, type(question).__module__, cast(BaseModel, question))
    body = m.Event.model_validate_json(answer).body
    if isinstance(body, m.Failure):
        raise error_named(body.kind, body.message)
    return cast(R, body)


def run_on_head(target: Target, module: str, query: BaseModel) -> str:
    """Returns the module's answer."""
    command = shlex.join(["python", "-m", module, query.model_dump_json()])
    if LACKS_TENSORSTORE in (log := _run_job(target, command, [])):
        log = _run_job(target, command, [versions.TENSORSTORE])
    if ANSWER not in log:
        raise ClusterError("The job that reads the store failed.", *log.splitlines()[-8:])
    return log.rpartition(ANSWER)[2].splitlines()[0]


def _run_job(target: Target, command: str, packages: list[str]) -> str:
    if not (api := target.api()):
        raise ClusterError(f"{target.name} is gone, and the store is reached through it.")
    job_id = f"tpunb-saves-{secrets.token_hex(6)}"
    env = {
        "py_modules": [job.upload(api, job.cluster_package())],
        **({"pip": packages} if packages else {}),
    }
    api.submit(job_id, command, env, {})
    if not job.wait_for_end(api, job_id, _JOB_S):
        job.stop(api, job_id)
    return f"{api.logs(job_id)}\n{((done := api.job(job_id)) and done.message) or ''}"
