"""How a slice's Ray job describes itself, to Ray's dashboard and to other tpunb users."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from tpunb.clusters.ray_api import Job
from tpunb.errors import ShapeError
from tpunb.hardware.parsing import parse_shape
from tpunb.hardware.shapes import Shape


@dataclass(frozen=True)
class SliceJob:
    job_id: str
    name: str
    owner: str
    shape: Shape
    slices: int
    started_at: float = 0.0
    holds: bool = True  # False for a driver job, whose slices only have to exist

    @property
    def holder(self) -> str:
        return f"{self.owner} ({self.name})"

    def metadata(self) -> dict[str, str]:
        return {
            "tpunb.name": self.name,
            "tpunb.owner": self.owner,
            "tpunb.shape": str(self.shape),
            "tpunb.slices": str(self.slices),
        }


def slice_job(job: Job) -> SliceJob | None:
    """None for a job that holds no slice."""
    with contextlib.suppress(KeyError, ValueError, ShapeError):
        name, owner, shape, slices = (
            job.metadata[f"tpunb.{key}"] for key in ("name", "owner", "shape", "slices")
        )
        return SliceJob(job.id, name, owner, parse_shape(shape), int(slices), job.started_at)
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
