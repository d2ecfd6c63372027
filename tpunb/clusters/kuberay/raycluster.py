"""Reads a RayCluster object and its pods. Pure."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from tpunb.errors import ShapeError
from tpunb.hardware.parsing import parse_shape
from tpunb.hardware.shapes import Shape

Object = dict[str, Any]

ACCELERATOR_SELECTOR = "cloud.google.com/gke-tpu-accelerator"
TOPOLOGY_SELECTOR = "cloud.google.com/gke-tpu-topology"
TPU_RESOURCE = "google.com/tpu"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_REPLICA_LABELS = ("ray.io/worker-group-replica-name", "replicaIndex")


@dataclass(frozen=True)
class Group:
    """A TPU worker group. One replica is one slice."""

    index: int
    name: str
    shape: Shape
    chips_per_host: int
    hosts: int
    replicas: int
    fewest: int
    most: int
    labels: dict[str, str]

    @property
    def fault(self) -> str | None:
        """KubeRay's TPU webhook checks this only when the cluster is created."""
        if self.chips_per_host not in self.shape.chips_per_host_options:
            wanted = " or ".join(map(str, self.shape.chips_per_host_options))
            return (
                f"it asks for {self.chips_per_host} {TPU_RESOURCE}, and {self.shape} needs {wanted}"
            )
        if self.hosts != (wanted_hosts := self.shape.chips // self.chips_per_host):
            return f"its numOfHosts is {self.hosts}, and {self.shape} needs {wanted_hosts}"
        return None


@dataclass(frozen=True)
class Replica:
    group: str
    pods: tuple[Object, ...]

    @property
    def slice_name(self) -> str | None:
        return pod_env(self.pods[0]).get("TPU_NAME")

    @property
    def ready_hosts(self) -> int:
        return sum(condition(pod, "Ready").get("status") == "True" for pod in self.pods)


def tpu_groups(cluster: Object) -> list[Group]:
    groups = []
    for index, spec in enumerate(cluster["spec"].get("workerGroupSpecs") or []):
        with contextlib.suppress(KeyError, IndexError, ValueError, ShapeError):  # no TPU group
            pod = spec["template"]["spec"]
            selector, resources = pod["nodeSelector"], pod["containers"][0]["resources"]
            fewest, most = spec.get("minReplicas", 0), spec.get("maxReplicas", 2**31 - 1)
            if spec.get("suspend"):
                fewest = most = 0
            groups.append(
                Group(
                    index=index,
                    name=spec["groupName"],
                    shape=parse_shape(selector[TOPOLOGY_SELECTOR], selector[ACCELERATOR_SELECTOR]),
                    chips_per_host=int(
                        {**resources.get("requests", {}), **resources.get("limits", {})}[
                            TPU_RESOURCE
                        ]
                    ),
                    hosts=spec.get("numOfHosts", 1),
                    replicas=min(max(spec.get("replicas", 0), fewest), most),
                    fewest=fewest,
                    most=most,
                    labels=spec.get("labels") or {},
                )
            )
    return groups


def find_replicas(pods: list[Object]) -> list[Replica]:
    """Pods that are being deleted no longer count."""
    grouped: dict[tuple[str, str], list[Object]] = {}
    for pod in pods:
        metadata, labels = pod["metadata"], pod["metadata"].get("labels", {})
        if labels.get("ray.io/node-type") == "worker" and not metadata.get("deletionTimestamp"):
            replica = next((labels[n] for n in _REPLICA_LABELS if n in labels), metadata["name"])
            grouped.setdefault((labels.get("ray.io/group", ""), replica), []).append(pod)
    return [Replica(group, tuple(members)) for (group, _), members in sorted(grouped.items())]


def state_of(cluster: Object) -> str:
    if cluster["spec"].get("suspend"):
        return "queued" if QUEUE_LABEL in cluster["metadata"].get("labels", {}) else "suspended"
    status = cluster.get("status", {})
    if not status:
        return "not seen by an operator"
    head = condition(cluster, "HeadPodReady")
    # Before KubeRay 1.3 there are no conditions.
    is_ready = head.get("status") == "True" if head else status.get("state") == "ready"
    return "ready" if is_ready and status.get("head", {}).get("podName") else "head not ready"


def dashboard_port(cluster: Object) -> int:
    options = cluster["spec"]["headGroupSpec"].get("rayStartParams") or {}
    return int(options.get("dashboard-port", 8265))


def condition(item: Object, kind: str) -> Object:
    conditions = item.get("status", {}).get("conditions") or []
    return next((found for found in conditions if found["type"] == kind), {})


def pod_env(pod: Object) -> dict[str, str]:
    return {v["name"]: v.get("value", "") for v in pod["spec"]["containers"][0].get("env") or []}
