"""What a cluster has, worked out from its nodes' labels, and which slices to take."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tpunb._util.units import plural
from tpunb.errors import ReservationError, ShapeError
from tpunb.hardware.parsing import parse_shape
from tpunb.hardware.shapes import Shape

SLICE_NAME_LABEL = "ray.io/tpu-slice-name"
WORKER_ID_LABEL = "ray.io/tpu-worker-id"
TOPOLOGY_LABEL = "ray.io/tpu-topology"
POD_TYPE_LABEL = "ray.io/tpu-pod-type"
GROUP_LABEL = "tpunb.dev/group"  # the worker group, in a RayCluster from tpunb's manifest

DEMAND_ROLE = "demand"  # a group that only shows the autoscaler a need, and lets go once placed
_GROUP_PREFIX = "tpunb|"


class Holder(str):
    """Who uses some chips, in words. `job_id` is set if that is a tpunb job or Serve replica."""

    job_id: str | None = None

    @classmethod
    def of_job(cls, job_id: str, owner: str, name: str) -> Holder:
        holder = cls(f"{owner} ({name})")
        holder.job_id = job_id
        return holder


OTHER_WORK = Holder("other Ray work")


@dataclass(frozen=True)
class Supply:
    """How many alike slices a cluster has, or could have."""

    shape: Shape
    chips_per_host: int
    slices: int
    free: int | None = None  # None where `slices` is a limit


@dataclass(frozen=True)
class Node:
    """A live Ray node. `holder` says who uses its chips, if anyone does."""

    node_id: str
    address: str
    labels: Mapping[str, str]
    tpus: int
    holder: Holder | None = None


@dataclass(frozen=True)
class ClusterSlice:
    """The live hosts of one physical slice, by worker id."""

    name: str
    shape: Shape
    nodes: tuple[Node, ...]

    @property
    def chips_per_host(self) -> int:
        # RAY_TPU_RESOURCE_PER_CHIP makes Ray count devices, so go by the nearest real layout.
        return min(self.shape.chips_per_host_options, key=lambda n: abs(n - self.nodes[0].tpus))

    @property
    def hosts(self) -> int:
        return self.shape.chips // self.chips_per_host

    @property
    def whole(self) -> bool:
        worker_ids = [node.labels[WORKER_ID_LABEL] for node in self.nodes]
        return worker_ids == [str(n) for n in range(self.hosts)] and all(
            node.tpus >= self.chips_per_host for node in self.nodes
        )

    @property
    def holders(self) -> list[Holder]:
        return sorted({node.holder for node in self.nodes if node.holder})

    @property
    def free(self) -> bool:
        return self.whole and not self.holders

    @property
    def state(self) -> str:
        if self.holders:
            return f"held by {', '.join(self.holders)}"
        if (tpus := self.nodes[0].tpus) < self.chips_per_host:
            return f"split into Ray nodes of {plural(tpus, 'chip')}, and tpunb needs whole hosts"
        if len({node.labels[WORKER_ID_LABEL] for node in self.nodes}) < len(self.nodes):
            return "the name of two slices at once; give each slice a worker group of its own"
        return "free" if self.whole else f"incomplete, {len(self.nodes)} of {self.hosts} hosts up"


def group_name(holder: Holder, role: str) -> str:
    """A placement group's name, which tells everyone else who holds the slice."""
    return f"{_GROUP_PREFIX}{holder.job_id}|{role}|{holder}"


def holder_of_group(name: str) -> Holder | None:
    if not name.startswith(_GROUP_PREFIX) or name.count("|") < 3:
        return Holder(f"the placement group {name}") if name else OTHER_WORK
    _, job_id, role, text = name.split("|", 3)
    holder = Holder(text)
    holder.job_id = job_id
    return None if role.startswith(DEMAND_ROLE) else holder


def uses_tpus(resources: Mapping[str, float]) -> bool:
    """Whether a demand takes chips or a slice's head resource."""
    return any(
        amount > 0 and (name == "TPU" or (name.startswith("TPU-") and name.endswith("-head")))
        for name, amount in resources.items()
    )


def find_slices(nodes: Iterable[Node]) -> list[ClusterSlice]:
    grouped: dict[tuple[str, str, str], list[Node]] = defaultdict(list)
    for node in nodes:
        name, topology, pod_type, worker_id = (
            node.labels.get(label, "")
            for label in (SLICE_NAME_LABEL, TOPOLOGY_LABEL, POD_TYPE_LABEL, WORKER_ID_LABEL)
        )
        if node.tpus and name and topology and pod_type and worker_id.isdecimal():
            grouped[name, topology, pod_type].append(node)
    slices = []
    for (name, topology, pod_type), members in sorted(grouped.items()):
        try:
            shape = parse_shape(topology, pod_type.rpartition("-")[0])
        except ShapeError:
            continue  # a generation that tpunb does not know
        members.sort(key=lambda node: int(node.labels[WORKER_ID_LABEL]))
        slices.append(ClusterSlice(name, shape, tuple(members)))
    return slices


def supplies_of(slices: Iterable[ClusterSlice]) -> list[Supply]:
    return [Supply(found.shape, found.chips_per_host, 1, found.free) for found in slices]


def check_offered(supplies: Sequence[Supply], shape: Shape, count: int, *remedies: str) -> None:
    """Raises if no wait would bring `count` such slices with one host layout."""
    alike, total, free = Counter[tuple[Shape, int]](), Counter[Shape](), Counter[Shape]()
    for supply in supplies:
        alike[supply.shape, supply.chips_per_host] += supply.slices
        total[supply.shape] += supply.slices
        if supply.free is not None:
            free[supply.shape] += supply.free
    if any(alike[shape, chips] >= count for chips in shape.chips_per_host_options):
        return
    offers = [
        f"{s} ({plural(n, 'slice')}, {free[s]} free)"
        if s in free
        else f"{s} (up to {plural(n, 'slice')})"
        for s, n in total.items()
    ]
    wanted = f"no {shape} slice" if count == 1 else f"fewer than {count} {shape} slices"
    raise ReservationError(
        f"This cluster has {wanted}.",
        f"It has: {', '.join(offers)}." if offers else "It has no TPU slices at all.",
        *remedies or ["Ask for another shape, or add or scale up a TPU worker group."],
    )


def choose_free(slices: Sequence[ClusterSlice], shape: Shape, count: int) -> list[ClusterSlice]:
    """`count` wholly free slices with one host layout, or none if they must be waited for."""
    check_offered(supplies_of(slices), shape, count)
    for chips in shape.chips_per_host_options:
        free = [s for s in slices if s.shape == shape and s.chips_per_host == chips and s.free]
        if len(free) >= count:
            return free[:count]
    return []


def describe_obstacles(slices: Sequence[ClusterSlice], shape: Shape) -> str:
    return "; ".join(f"{s.name} is {s.state}" for s in slices if s.shape == shape and not s.free)
