"""A RayCluster for some shapes, the least RBAC to use it, and its node pools. Pure."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from tpunb.clusters.kuberay.names import kubernetes_name
from tpunb.clusters.kuberay.raycluster import (
    ACCELERATOR_SELECTOR,
    QUEUE_LABEL,
    TOPOLOGY_SELECTOR,
    TPU_RESOURCE,
    Object,
)
from tpunb.errors import TpunbError
from tpunb.hardware.inventory import POD_TYPE_LABEL, TOPOLOGY_LABEL
from tpunb.hardware.shapes import Shape
from tpunb.units import parse_duration

_LONGEST_NAME = 41  # KubeRay cuts the names that it derives from longer ones
_LEAST_IDLE_S = 600  # a slice's first host must outlast the start of its last
_CPUS_PER_CHIP, _GIB_PER_CHIP = 6, 32  # below every TPU machine's own ratio

# The verbs that connecting, scaling and explaining a wait take.
LEAST_RBAC = {
    "rayclusters.ray.io": ("get", "list", "patch"),
    "pods": ("list",),
    "events": ("list",),
    "pods/portforward": ("get", "create"),
}


@dataclass
class ClusterOptions:
    name: str = "tpunb"
    namespace: str = "default"
    max_slices: int = 1
    idle_timeout: str = "10m"
    spot: bool = False
    flex_start: bool = False
    reservation: str | None = None
    queue: str | None = None
    service_account: str | None = None
    image: str | None = None
    ray_version: str | None = None
    user: str | None = None

    def __post_init__(self) -> None:
        self.name = kubernetes_name(self.name, "a RayCluster", _LONGEST_NAME)
        for field in ("namespace", "reservation", "queue", "service_account"):
            if (typed := getattr(self, field)) is not None:
                setattr(self, field, kubernetes_name(typed, f"a {field.replace('_', ' ')}"))
        if self.spot + self.flex_start + bool(self.reservation) > 1:
            raise TpunbError("Choose one of --spot, --flex-start and --reservation.")
        if not 1 <= self.max_slices <= 256:
            raise TpunbError(f"--max-slices takes a number from 1 to 256, not {self.max_slices}.")
        self.idle_s = round(parse_duration(self.idle_timeout, "--idle-timeout"))
        if self.idle_s < _LEAST_IDLE_S:
            raise TpunbError(
                "--idle-timeout must be at least 10m.",
                "With less, Ray can take back a slice's first host before its last has started.",
            )
        tagged = (
            re.search(r":(\d+\.\d+\.\d+)\b", self.image or "")
            if "rayproject/" in (self.image or "")
            else None
        )
        self.ray_version = self.ray_version or (
            tagged[1] if tagged else importlib.metadata.version("ray")
        )
        self.image = self.image or f"rayproject/ray:{self.ray_version}-py312-tpu"


def manifest_text(shapes: Sequence[Shape], options: ClusterOptions) -> str:
    return as_yaml(setup_commands(shapes, options), [ray_cluster(shapes, options), *rbac(options)])


def as_yaml(comments: Sequence[str], documents: Sequence[Object]) -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    text = yaml.dump_all(documents, Dumper=Dumper, sort_keys=False, explicit_start=True)
    return "".join(f"# {line}".rstrip() + "\n" for line in comments) + text


def ray_cluster(shapes: Sequence[Shape], options: ClusterOptions) -> Object:
    metadata: Object = {"name": options.name, "namespace": options.namespace}
    if options.queue:
        metadata["labels"] = {QUEUE_LABEL: options.queue}
        metadata["annotations"] = {"kueue.x-k8s.io/elastic-job": "true"}  # or it may not autoscale
    head = _pod("ray-head", {"cpu": "4", "memory": "16Gi"}, options)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": metadata,
        "spec": {
            "rayVersion": options.ray_version,
            "authOptions": {"mode": "token"},
            "enableInTreeAutoscaling": True,
            "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": options.idle_s},
            "headGroupSpec": {"rayStartParams": {}, "template": {"spec": head}},
            "workerGroupSpecs": [_worker_group(shape, options) for shape in dict.fromkeys(shapes)],
        },
    }


def rbac(options: ClusterOptions) -> list[Object]:
    metadata = {"name": f"{options.name}-user", "namespace": options.namespace}
    rules = [
        {
            "apiGroups": [name.partition(".")[2]],
            "resources": [name.partition(".")[0]],
            "verbs": list(verbs),
        }
        for name, verbs in LEAST_RBAC.items()
    ]
    rules.append(
        {
            "apiGroups": [""],
            "resources": ["secrets"],
            "resourceNames": [options.name],
            "verbs": ["get"],
        }
    )
    group = "rbac.authorization.k8s.io"
    role = {"apiVersion": f"{group}/v1", "kind": "Role", "metadata": metadata, "rules": rules}
    binding = {
        "apiVersion": f"{group}/v1",
        "kind": "RoleBinding",
        "metadata": metadata,
        "roleRef": {"apiGroup": group, "kind": "Role", "name": metadata["name"]},
        "subjects": [{"apiGroup": group, "kind": "User", "name": options.user}],
    }
    return [role, binding] if options.user else [role]


def setup_commands(shapes: Sequence[Shape], options: ClusterOptions) -> list[str]:
    lines = [
        "Once, with CLUSTER, LOCATION and ZONE set. The Ray add-on brings the TPU webhook:",
        "  gcloud container clusters update $CLUSTER --location $LOCATION "
        "--update-addons=RayOperator=ENABLED",
        "Node pools that scale from zero. A slice of several hosts needs a pool of its own:",
    ]
    for shape in dict.fromkeys(shapes):
        lines += [f"  {line}" for line in _node_pools(shape, options)]
    if options.queue:
        lines.append(
            "Kueue needs its ElasticJobsViaWorkloadSlices feature for a cluster that scales."
        )
    if not options.user:
        role = f"{options.name}-user"
        lines += [
            "Let someone use it:",
            f"  kubectl -n {options.namespace} create rolebinding {role} --role {role} "
            "--user EMAIL",
        ]
    return [*lines, f"Then, in a notebook: %tpu_connect {options.namespace}/{options.name}"]


def _group_name(shape: Shape) -> str:
    return f"{shape.chip.name}-{shape.topology}"


def _placement_policy(shape: Shape) -> str | None:
    return f"tpunb-{_group_name(shape)}" if shape.chip.name == "v7x" and shape.hosts > 1 else None


def _pod(container: str, resources: dict[str, str], options: ClusterOptions) -> Object:
    limits = {
        name: amount for name, amount in resources.items() if name == TPU_RESOURCE
    } or resources
    return {
        **({"serviceAccountName": options.service_account} if options.service_account else {}),
        "restartPolicy": "Never",  # the v2 autoscaler takes a pod for one Ray node
        "containers": [
            {
                "name": container,
                "image": options.image,
                "resources": {"requests": resources, "limits": limits},
            }
        ],
    }


def _worker_group(shape: Shape, options: ClusterOptions) -> Object:
    chips = shape.chips_per_host
    # No CPU or memory limit: the pod has its machine to itself, and JAX should use all of it.
    resources = {
        "cpu": str(_CPUS_PER_CHIP * chips),
        "memory": f"{_GIB_PER_CHIP * chips}Gi",
        TPU_RESOURCE: str(chips),
    }
    pod = _pod("ray-worker", resources, options)
    capacity = {
        "gke-spot": options.spot and "true",
        "gke-flex-start": options.flex_start and "true",
        "reservation-name": options.reservation,
        "placement-policy-name": _placement_policy(shape),
    }
    pod["nodeSelector"] = {
        ACCELERATOR_SELECTOR: shape.gke_accelerator,
        TOPOLOGY_SELECTOR: shape.topology,
        **{f"cloud.google.com/{name}": value for name, value in capacity.items() if value},
    }
    return {
        "groupName": _group_name(shape),
        "replicas": 0,
        "minReplicas": 0,
        "maxReplicas": options.max_slices,
        "numOfHosts": shape.hosts,
        # The autoscaler matches pending demand against these, before any node exists.
        "labels": {
            POD_TYPE_LABEL: shape.ray_pod_type,
            TOPOLOGY_LABEL: shape.topology,
            "ray.io/accelerator-type": shape.chip.ray_accelerator_type,
        },
        "rayStartParams": {},
        "template": {"spec": pod},
    }


def _node_pools(shape: Shape, options: ClusterOptions) -> list[str]:
    lines, flags = [], [f"--machine-type {shape.machine_type()}"]
    if policy := _placement_policy(shape):
        lines.append(
            f"gcloud compute resource-policies create workload-policy {policy} --region $LOCATION "
            f"--type HIGH_THROUGHPUT --accelerator-topology {shape.topology}"
        )
        flags.append(f"--placement-policy {policy}")
    elif shape.hosts > 1:
        flags.append(f"--tpu-topology {shape.topology}")
    most_nodes = shape.hosts if shape.hosts > 1 else options.max_slices
    flags.append(f"--num-nodes 0 --enable-autoscaling --min-nodes 0 --max-nodes {most_nodes}")
    if options.spot:
        flags.append("--spot")
    if options.flex_start:
        flags.append("--flex-start --reservation-affinity none --no-enable-autorepair")
    if options.reservation:
        flags.append(f"--reservation-affinity specific --reservation {options.reservation}")
    for number in range(options.max_slices if shape.hosts > 1 else 1):
        lines.append(
            f"gcloud container node-pools create {_group_name(shape)}-{number} --cluster $CLUSTER "
            f"--location $LOCATION --node-locations $ZONE {' '.join(flags)}"
        )
    return lines
