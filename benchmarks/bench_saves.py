"""Saves and loads beside plain Orbax, on two hosts, then kills. Argument: how many kills."""

import collections
import re
import statistics
import sys
import tempfile
import time

import numpy as np
from harness import alternate, private_state

import tpunb
from tests.keeping import kill_during_saves
from tpunb.client.logs import gather_logs

STATE = """
import os, shutil, threading, time, jax, numpy as np, psutil, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
make = jax.jit(lambda n, size: jax.random.normal(jax.random.key(n), (size, 1024)), static_argnums=1, out_shardings=rows)
state = {f"layer{n}": make(n, 8192 if n < 32 else 8) for n in range(96)}
like = jax.tree.map(ocp.utils.to_shape_dtype_struct, jax.block_until_ready(state))
train = jax.jit(lambda s: ({**s, "layer95": s["layer95"] - s["layer95"].mean()}), donate_argnums=0)
def orbax(action, *given, **options):
    with ocp.StandardCheckpointer() as checkpointer:
        return getattr(checkpointer, action)(*given, **options)
"""
RESET_PEAK = (
    "open('/proc/self/clear_refs', 'w').write('5'); os.before = psutil.Process().memory_info().rss"
)
PEAK = (
    "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024 - os.before)"
)
LOOP = """times = []
for step in range(10**9):
    state = jax.block_until_ready(train(state))
    times.append(time.monotonic())
    time.sleep(0.02)
"""
SHARDS_BYTES = 512 << 20  # on each host


def compare(held, folder):
    peaks = collections.defaultdict(list)

    def timed(name, work):
        def measure():
            held.run(RESET_PEAK)
            started = time.perf_counter()
            work()
            seconds = time.perf_counter() - started
            peaks[name].append(max(int(host.stdout) for host in held.run(PEAK).hosts.values()))
            return seconds

        return measure

    for what, ours, theirs in [
        ("Save", lambda: held.save("bench"), f"orbax('save', '{folder}/orbax', state, force=True)"),
        ("Load", lambda: held.load("bench"), f"state = orbax('restore', '{folder}/orbax', like)"),
    ]:
        sides = {"ours": ours, "theirs": lambda code=theirs: held.run(code)}
        times = alternate(5, **{side: timed((what, side), work) for side, work in sides.items()})
        copies = [max(peaks[what, side]) / SHARDS_BYTES for side in sides]
        print(
            f"{what}: tpunb {times['ours']:.2f} s, Orbax {times['theirs']:.2f} s, share {times['ours'] / times['theirs']:.2f}; "
            f"peak memory {copies[0]:.2f} and {copies[1]:.2f} copies of a host's shards",
            flush=True,
        )


def pause(cluster, held):
    cluster.reserve(held.shape, name=held.name, autosave="3s")
    try:
        held.run(LOOP, timeout=30)
    except tpunb.CellError:
        gaps = sorted(np.diff(held.pull("times", 0)))
    waits = re.findall(r"The loop waited (\S+) s", gather_logs(held.name))
    print(
        f"{len(waits)} autosaves paused the loop for a median of {statistics.median(map(float, waits)):.2f} s; "
        f"its longest step took {gaps[-1]:.2f} s, and its median {statistics.median(gaps):.3f} s",
        flush=True,
    )


if __name__ == "__main__":
    with (
        private_state(),
        tempfile.TemporaryDirectory() as folder,
        tpunb.connect("local") as cluster,
    ):
        with cluster.reserve("2x2x2 v4") as held:
            held.run(STATE)
            compare(held, folder)
            pause(cluster, held)
        count = int(sys.argv[1]) if sys.argv[1:] else 100
        outcomes = collections.Counter(
            kill_during_saves(cluster, "2x2x2 v4", count) if count else ()
        )
        print(
            f"{sum(n for (*_, whole), n in outcomes.items() if whole)} of {count} kills left a whole save: {dict(outcomes)}"
        )
