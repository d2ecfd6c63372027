"""One host's Chrome trace, as JAX's profiler writes it for CPUs and for TPUs. Pure."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tpunb.protocol import PROFILED_CELL

Event = dict[str, Any]

_COLLECTIVE = re.compile(
    r"all[-_ ](reduce|gather|to-all)|reduce[-_]scatter|collective|^(send|recv|psum|ppermute)"
)
_HOLDS_OTHERS = re.compile(r"(while|call|conditional|cond)\b")
_COMPILING = ("backend_compile", "lower_sharding_computation")


@dataclass
class HostTimes:
    """Seconds. The device figures are means over the host's devices."""

    cell: float
    compiling: float
    compute: float
    collectives: float
    operations: Counter[str]

    @property
    def waiting(self) -> float:
        return max(0.0, self.cell - self.compiling - self.compute - self.collectives)


def read_trace(events: Sequence[Event], device_count: int) -> HostTimes:
    tracks = {
        (event["pid"], event["tid"])
        for event in events
        if event.get("name") == "thread_name" and event["args"]["name"] == "XLA Ops"
    }
    spans = [event for event in events if event.get("ph") == "X"]
    by_device: dict[object, list[tuple[Event, bool]]] = defaultdict(list)
    operations: Counter[str] = Counter()
    for span in spans:
        details = span.get("args", {})
        is_op = (span["pid"], span["tid"]) in tracks if tracks else "hlo_op" in details
        name = span["name"].lstrip("%").partition(" ")[0]
        if is_op and not _HOLDS_OTHERS.match(name) and name != "end:":
            is_collective = any(map(_COLLECTIVE.search, (name, details.get("hlo_category", ""))))
            by_device[span["pid"], details.get("device_ordinal")].append((span, is_collective))
            operations[name] += span["dur"] / 1e6 / device_count
    busy = sum(_covered(span for span, _ in ops) for ops in by_device.values()) / device_count
    compute = (
        sum(_covered(span for span, talks in ops if not talks) for ops in by_device.values())
        / device_count
    )
    return HostTimes(
        cell=_covered(span for span in spans if span["name"] == PROFILED_CELL) or _covered(spans),
        compiling=_covered(span for span in spans if span["name"].startswith(_COMPILING)),
        compute=compute,
        collectives=busy - compute,
        operations=operations,
    )


def stragglers(hosts: Mapping[int, HostTimes]) -> list[int]:
    """Hosts wait for the slowest inside their collectives, so it is the one with least there."""
    most, cell = max(t.collectives for t in hosts.values()), fmean(t.cell for t in hosts.values())
    return [
        h for h, t in hosts.items() if t.collectives < most / 2 and most - t.collectives > cell / 10
    ]


def merge(traces: Mapping[int, Sequence[Event]]) -> list[Event]:
    """For Perfetto: each host's processes under its own number, timed from the cell's start."""
    merged, pids = [], dict[tuple[int, int], int]()
    for host, events in traces.items():
        start = next((event["ts"] for event in events if event.get("name") == PROFILED_CELL), 0)
        for event in (event for event in events if "pid" in event):
            event = {**event, "pid": pids.setdefault((host, event["pid"]), len(pids) + 1)}
            if "ts" in event:
                event["ts"] = max(0, event["ts"] - start)
            if event.get("name") == "process_name":
                event["args"] = {"name": f"host {host} {event['args']['name']}"}
            merged.append(event)
    return merged


def _covered(spans: Iterable[Event]) -> float:
    total, reached = 0.0, 0.0
    for start, end in sorted((span["ts"], span["ts"] + span["dur"]) for span in spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e6
