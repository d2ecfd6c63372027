"""How a slice's Ray job describes itself, to Ray's dashboard and to other tpunb users."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from tpunb.clusters.ray_api import Job
from tpunb.errors import ShapeError
from tpunb.hardware.inventory import Holder
from tpunb.hardware.parsing import parse_shape
from tpunb.hardware.shapes import Shape


@dataclass(frozen=True)
class SliceJob:
    job_id: str
    name: str
    owner: str
    shape: Shape | None  # None for a Ray driver
    slices: int
    started_at: float = 0.0
    holds: bool = True  # False for a driver job, whose slices only have to exist

    @property
    def holder(self) -> Holder:
        return Holder.of_job(self.job_id, self.owner, self.name)

    def metadata(self) -> dict[str, str]:
        return {
            "tpunb.name": self.name,
            "tpunb.owner": self.owner,
            "tpunb.shape": str(self.shape or ""),
            "tpunb.slices": str(self.slices),
        }


def slice_job(job: Job) -> SliceJob | None:
    """None for a job that holds no slice."""
    with contextlib.suppress(KeyError, ValueError, ShapeError):
        name, owner, shape, slices = (
            job.metadata[f"tpunb.{key}"] for key in ("name", "owner", "shape", "slices")
        )
        return SliceJob(
            job.id, name, owner, parse_shape(shape) if shape else None, int(slices), job.started_at
        )
    return None


def rekey_metadata(job_id: str, owner: str) -> dict[str, str]:
    return {"tpunb.rekeys": job_id, "tpunb.owner": owner}


def live_slice_jobs(jobs: list[Job]) -> list[SliceJob]:
    """A job's record cannot change, so its owner is whoever last took it over."""
    owners = {
        job.metadata["tpunb.rekeys"]: job.metadata.get("tpunb.owner", "")
        for job in sorted(jobs, key=lambda job: job.started_at)
        if "tpunb.rekeys" in job.metadata and job.status == "SUCCEEDED"
    }
    found = filter(None, (slice_job(job) for job in jobs if job.is_live))
    return [replace(job, owner=owners.get(job.job_id, job.owner)) for job in found]


def want_metadata(job_id: str, shape: Shape, slices: int) -> dict[str, str]:
    return {"tpunb.wanted-by": job_id, "tpunb.wanted": str(shape), "tpunb.slices": str(slices)}


def wanted_slices(jobs: list[Job]) -> list[SliceJob]:
    """What live drivers have last asked to exist, of each shape."""
    live, wants = {job.id for job in jobs if job.is_live}, {}
    for job in sorted(jobs, key=lambda job: job.started_at):
        if (asker := job.metadata.get("tpunb.wanted-by")) in live:
            shape, slices = (
                parse_shape(job.metadata["tpunb.wanted"]),
                int(job.metadata["tpunb.slices"]),
            )
            wants[asker, shape] = SliceJob(job.id, "", "", shape, slices, holds=False)
    return list(wants.values())
