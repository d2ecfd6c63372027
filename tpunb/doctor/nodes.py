"""The checks of what a node has, and of whether it can write the cluster's bucket."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator, Mapping

from tpunb.client.reserving import job
from tpunb.clusters.ray_api import RayApi
from tpunb.doctor.check import Check
from tpunb.errors import ClusterError
from tpunb.protocol import versions

_PROBE_S = 180


def check_head(api: RayApi) -> Iterator[Check]:
    name = f"tpunb-doctor-{secrets.token_hex(4)}"
    modules = [job.upload(api, job.cluster_package())]
    api.submit(name, "python -m tpunb.host.probe", {"py_modules": modules}, {})
    try:
        job.wait_for_end(api, name, _PROBE_S)
    finally:
        job.stop(api, name)
    lines = api.logs(name).splitlines()
    if not (answers := [line for line in lines if line.startswith('{"python"')]):
        raise ClusterError("A small job on the head gave no answer.", *lines[-8:])
    yield from check_node("The head", json.loads(answers[-1]))


def check_node(who: str, node: Mapping[str, str | None]) -> Iterator[Check]:
    packages = [f"{name} {node[name] or 'is missing'}" for name in ("jax", "ipykernel")]
    has = f"Python {node['python']}, {', '.join(packages)}"
    if warning := versions.jax_warning(filter(None, [node["jax"]])):
        yield Check(who, "note", f"{has}.\n{warning}")
    elif node["jax"] and node["ipykernel"]:
        yield Check(who, "ok", has)
    else:
        yield Check(who, "ok", f"{has}\ntpunb installs what it needs, from a package index.")
    if node["bucket_fault"]:
        remedy = "Run the bucket's commands from: tpunb manifest SHAPE --bucket"
        text = f"{who} cannot write {node['bucket']}. {node['bucket_fault']}"
        yield Check("Bucket", "failed", f"{text}\n{remedy} {node['bucket']}")
    elif node["bucket"]:
        yield Check("Bucket", "ok", f"{who} wrote a file in {node['bucket']}, and deleted it")
