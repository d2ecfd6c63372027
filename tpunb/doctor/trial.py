"""Reserves a slice and tries on it what only real hardware can confirm."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator

from tpunb.client.cluster import Cluster
from tpunb.client.slice import Slice
from tpunb.doctor.check import Check, attempt
from tpunb.errors import CellError, TpunbError
from tpunb.hardware.shapes import Shape
from tpunb.protocol.metrics import LAUNCH_LAG, METRICS

_SET_UP = """
import sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
rows = NamedSharding(Mesh(jax.devices(), "d"), PartitionSpec("d"))
x = jax.make_array_from_callback((jax.device_count(),), rows, lambda _: np.ones(1, "int32"))
step = jax.jit(lambda x: x + x.sum() // x.sum(), out_shardings=rows)
steps = 0
"""
_LOOP = "while True:\n    x = step(x)\n    steps += 1"
_VERSIONS = "print(sys.version.split()[0], jax.__version__, jax.devices()[0].device_kind, sep=', ')"
_METRICS_S = 15
_REPORT = "This is a fault in tpunb on this hardware. Please report it with this output."


def try_slice(cluster: Cluster, shape: Shape) -> Iterator[Check]:
    started = time.monotonic()
    with cluster.reserve(shape, name=f"doctor-{secrets.token_hex(3)}", idle="5m") as held:
        kind = "emulated hosts" if held.emulated else "hosts"
        yield Check(
            "Reserve", "ok", f"{len(held.hosts)} {kind} in {time.monotonic() - started:.0f} s"
        )
        for subject, look in (
            ("Python, JAX, device", _versions),
            ("Collective", _collective),
            ("Stop", _stop),
            ("Restart", _restart),
        ):
            yield attempt(subject, lambda look=look: look(held))  # type: ignore[misc]
        yield from _metrics(held)


def _versions(held: Slice) -> str:
    order = [host.worker_id for host in held.hosts[:8]]
    return (
        f"{held.run(_SET_UP + _VERSIONS, timeout=120).hosts[0].stdout.strip()}; worker ids {order}"
    )


def _collective(held: Slice) -> str:
    held.run("total = int(x.sum()); wanted = x.size * (steps + 1)", timeout=120)
    total, wanted = held.pull("total"), held.pull("wanted")
    if not isinstance(total, int) or total != wanted:
        raise TpunbError(f"The sum is {total}, not {wanted}.", _REPORT)
    return f"every host has the right sum, {total}"


def _stop(held: Slice) -> str:
    held.run("step(step(x)).block_until_ready();", timeout=120)
    try:
        held.run(_LOOP, timeout=3)
    except CellError as error:
        if "after the step" not in str(error):
            raise TpunbError(f"The guard did not see the loop. {error}", _REPORT) from None
    return f"at step {held.pull('steps')}; {_collective(held)}"


def _restart(held: Slice) -> str:
    if lost := held.restart().lost:
        raise TpunbError(f"It lost {lost}.", _REPORT)
    return f"the sharded array came back; {_collective(held)}"


def _metrics(held: Slice) -> Iterator[Check]:
    deadline = time.monotonic() + _METRICS_S
    while True:
        chips = held.metrics()
        gaps = {n: why for chip in chips for n, why in chip["gaps"].items() if n != LAUNCH_LAG.name}
        if (chips and not gaps) or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    known = [n for n in METRICS if chips and chips[0].get(n) is not None and n not in gaps]
    if known:
        yield Check("Metrics", "ok", ", ".join(f"{name} {chips[0][name]:g}" for name in known))
    for name, why in gaps.items():
        remedy = "Add tpu-info to the image, and check that KubeRay's TPU webhook runs."
        yield Check("Metrics", "note", f"no {name}: {why}\n{remedy}")
