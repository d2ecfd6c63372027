"""What can be checked without libtpu. `tests/compiler` has the rest."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpunb import TpunbError
from tpunb.fit import attempts, search
from tpunb.fit.result import FitResult
from tpunb.hardware.chips import CHIPS
from tpunb.profile import traces

CELL = """
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
shaped = lambda shape, *spec: jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(Mesh(devices, "d"), P(*spec)))
jax.jit(lambda state: {{**state, "w": state["w"] + state["table"].sum()}}).lower({{"w": shaped(({rows}, 256), "d"), "table": shaped((512,))}})
"""
ON_CPUS = """
import json, sys, jax, numpy
from tpunb.fit_child import classify, compile_cell
outcomes = [compile_cell(source, numpy.array(jax.devices())) for source in sys.argv[1:]]
said = ["RESOURCE_EXHAUSTED: Ran out of memory on HBM, required (94.94G), available (31.25G)", "RESOURCE_EXHAUSTED: Ran out of memory in vmem"]
print(json.dumps(outcomes + [classify(RuntimeError(text)) for text in said]))
"""


@given(st.sampled_from(list(CHIPS.values())), st.floats(0.1, 20_000), st.floats(0, 0.99))
def test_the_search_finds_the_smallest_fit_in_five_compiles(chip, sharded, replicated):
    def outcome(shape):
        peak = int(1e9 * (sharded / shape.chips + replicated))
        return attempts.Attempt(
            shape, "fits" if peak <= 1e9 else "out of HBM", limit=10**9, peak=peak
        )

    found = FitResult()
    for shape in search.shapes_to_try([chip], found.attempts):
        found.attempts.append(outcome(shape))
    smallest = next(
        (shape for shape in search.ladder(chip) if outcome(shape).verdict == "fits"), None
    )
    assert len(found.attempts) <= 5 and found.smallest.get(chip.name) == smallest
    assert (
        repr(found).endswith(f"%tpu_slice {smallest}") == bool(smallest)
        and "<table>" in found._repr_html_()
    )


def test_a_cell_is_lowered_and_its_failures_are_told_apart():
    cells = [CELL.format(rows=8), CELL.format(rows=6), "x = 1\n1 / 0", "x = 1"]
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    good, uneven, broken, unlowered, hbm, vmem = json.loads(
        subprocess.check_output([sys.executable, "-c", ON_CPUS, *cells], env=env)
    )
    assert (good["verdict"], good["arguments"], good["donatable"]) == ("fits", 4096, 4096)
    assert good["replicated"] == [["argument[0]['table']", 2048]]
    assert (
        uneven["verdict"] == "does not divide"
        and "must end in a lowered program" in unlowered["detail"]
    )
    assert broken["detail"] == "line 3: 1 / 0\nZeroDivisionError: division by zero"
    assert (hbm["verdict"], hbm["peak"] >> 30, vmem["verdict"]) == ("out of HBM", 94, "error")


def test_without_libtpu_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(TpunbError, match=r'pip install "tpunb\[tpu\]"'):
        attempts.check_compiler()


def test_a_trace_in_the_tpu_layout():
    def span(pid, tid, name, start, length, **details):
        return {
            "ph": "X",
            "pid": pid,
            "tid": tid,
            "name": name,
            "ts": start * 1e6,
            "dur": length * 1e6,
            "args": details,
        }

    def trace(collective_s):
        events = [span(701, 1, "tpunb cell", 0, 10), span(701, 1, "backend_compile_and_load", 0, 1)]
        for pid in (3, 9):
            events += [
                {
                    "ph": "M",
                    "pid": pid,
                    "name": "process_name",
                    "args": {"name": f"/device:TPU:{pid}"},
                },
                {
                    "ph": "M",
                    "pid": pid,
                    "tid": 3,
                    "name": "thread_name",
                    "args": {"name": "XLA Ops"},
                },
                span(pid, 2, "jit_step(1)", 1, 9),  # on the line of whole modules
                span(pid, 3, "while.1", 1, 9),
                span(pid, 3, "fusion.7", 1, 2, hlo_category="convolution fusion"),
                span(pid, 3, "fusion.8", 3, collective_s, hlo_category="all-reduce-scatter fusion"),
            ]
        return events

    hosts = {0: traces.read_trace(trace(6), 2), 1: traces.read_trace(trace(1), 2)}
    assert (hosts[1].compiling, hosts[1].compute, hosts[1].collectives, hosts[1].waiting) == (
        1,
        2,
        1,
        6,
    )
    assert hosts[0].operations == {"fusion.7": 2, "fusion.8": 6} and traces.stragglers(hosts) == [1]
    assert len({event["pid"] for event in traces.merge({0: trace(6), 1: trace(1)})}) == 6
