"""A Ray cluster that somebody else runs, known by its dashboard's address."""

from __future__ import annotations

import contextlib
from urllib.parse import urlsplit

from tpunb import settings
from tpunb.clusters.ray_api import RayApi
from tpunb.clusters.target import OnStage, Target
from tpunb.errors import ClusterError
from tpunb.hardware.shapes import Shape


class AddressTarget(Target):
    def __init__(self, address: str) -> None:
        self.name = _normalize(address)

    def check(self) -> None:
        self.api().check_version()

    def api(self) -> RayApi:
        return RayApi(self.name, *settings.ray_token())

    def provide(
        self, job_id: str, shape: Shape, count: int, on_stage: OnStage
    ) -> contextlib.AbstractContextManager[RayApi]:
        return contextlib.nullcontext(self.api())

    def driver_routes(self, node_address: str, port: int) -> list[tuple[str, int]]:
        hosts = dict.fromkeys([urlsplit(self.name).hostname or node_address, node_address])
        return [(host, port) for host in hosts]


def _normalize(address: str) -> str:
    """Also takes `HEAD:8265`, and a link copied from the dashboard."""
    example = "Give the Ray dashboard's address, like http://HEAD:8265."
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        _ = url.port
    except ValueError as error:
        raise ClusterError(f"That is not a valid address: {error}.", example) from None
    if url.username or url.password:
        raise ClusterError("An address must not hold a password.", "Set RAY_AUTH_TOKEN instead.")
    if url.scheme not in ("http", "https") or not url.hostname:
        reason = "tpunb uses Ray's Jobs API, not Ray Client." if url.scheme == "ray" else ""
        raise ClusterError(f"{address[:80]!r} is not an HTTP address.", reason, example)
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/')}"
