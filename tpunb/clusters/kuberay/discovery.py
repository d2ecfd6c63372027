"""Finds the RayClusters in a context."""

from __future__ import annotations

from tpunb.clusters.kuberay.kube_api import RAYCLUSTERS, Forbidden, KubeApi
from tpunb.clusters.kuberay.login import Login
from tpunb.clusters.kuberay.raycluster import state_of, tpu_groups
from tpunb.clusters.kuberay.target import target_name


def find_clusters(context: str | None) -> dict[str, str]:
    """Each one's target, with its state and shapes."""
    kube = KubeApi(Login(context))
    try:
        clusters = kube.find(RAYCLUSTERS, None)
    except Forbidden:
        clusters = kube.find(RAYCLUSTERS, kube.login.namespace)
    found = {}
    for cluster in clusters:
        metadata = cluster["metadata"]
        shapes = [f"{g.shape} ({g.replicas} up, at most {g.most:,})" for g in tpu_groups(cluster)]
        name = target_name(metadata["namespace"], metadata["name"], kube.login.context)
        found[name] = f"{state_of(cluster)}: {', '.join(shapes) or 'no TPU groups'}"
    return found
