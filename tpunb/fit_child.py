"""Compiles one cell for one slice: `python -m tpunb.fit_child REQUEST RESULT`, both JSON files.

It is a process of its own, so that the notebook never imports JAX and Stop can end a compile.
"""

from __future__ import annotations

import ast
import json
import linecache
import math
import re
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

_CELL = "<cell>"
_DOES_NOT_DIVIDE = re.compile(
    r"divisible|evenly divide|does not divide|cannot reshape array of size"
    r"|Number of devices \d+ must|must equal the product of mesh_shape"
)
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([KMGT])")


def compile_cell(source: str, devices: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {"limit": getattr(devices[0], "device_memory_bytes_limit", None)}
    try:
        lowered = _lower(source, devices)
        facts.update(_describe_arguments(lowered, len(devices)))
        memory = lowered.compile().memory_analysis()
    except Exception as error:
        return {**facts, **classify(error)}
    sizes = {"peak": memory.peak_memory_in_bytes, "temporaries": memory.temp_size_in_bytes}
    return {**facts, **sizes, "verdict": "fits"}


def classify(error: Exception) -> dict[str, Any]:
    text = str(error)
    # A Pallas kernel that overflows VMEM is RESOURCE_EXHAUSTED too, and no larger slice helps.
    if "RESOURCE_EXHAUSTED" in text and "hbm" in text.partition("\n")[0].lower():
        sizes = [float(n) * 1024 ** " KMGT".index(unit) for n, unit in _SIZE.findall(text[:400])]
        return {"verdict": "out of HBM", "peak": int(max(sizes[:2])) if sizes else None}
    if isinstance(error, ValueError) and _DOES_NOT_DIVIDE.search(text):
        return {"verdict": "does not divide", "detail": text.splitlines()[0][:400]}
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == _CELL]
    lines = [f"line {frame.lineno}: {frame.line}" for frame in frames]
    return {
        "verdict": "error",
        "detail": "\n".join([*lines, f"{type(error).__name__}: {text[:2000]}"]),
    }


def _lower(source: str, devices: Any) -> Any:
    source = f"\n{source}"  # below the magic's line, as in the editor
    linecache.cache[_CELL] = (len(source), None, source.splitlines(keepends=True), _CELL)
    statements, scope = ast.parse(source, _CELL).body, {"__name__": "__main__", "devices": devices}
    last = statements.pop() if statements else None
    exec(compile(ast.Module(statements, []), _CELL, "exec"), scope)
    value = isinstance(last, ast.Expr) and eval(
        compile(ast.Expression(last.value), _CELL, "eval"), scope
    )
    if not isinstance(value, jax.stages.Lowered):
        raise TypeError("The cell must end in a lowered program: jax.jit(step).lower(shapes…)")
    return value


def _describe_arguments(lowered: Any, device_count: int) -> dict[str, Any]:
    # JAX has no public way to these before a compile, which is what fails when HBM is short.
    private = lowered._lowering.compile_args
    everything = jax.tree_util.tree_flatten_with_path(lowered.args_info)[0]
    used = [everything[n] for n in sorted(private["kept_var_idx"])]
    shardings = [s if hasattr(s, "shard_shape") else None for s in private["in_shardings"]]
    if not any(
        d.platform == "tpu" or device_count > 1 for s in shardings if s for d in s.device_set
    ):
        raise TypeError(
            "No argument is placed on `devices`. Give each ShapeDtypeStruct a sharding."
        )
    outputs = Counter((tuple(out.shape), out.dtype) for out in jax.tree.leaves(lowered.out_info))
    outputs.subtract((tuple(info.shape), info.dtype) for _, info in used if info.donated)
    total, donatable, replicated = 0, 0, []
    for (path, info), sharding in zip(used, shardings, strict=True):
        shape = sharding.shard_shape(info.shape) if sharding else info.shape
        total += (size := math.prod(shape) * info.dtype.itemsize)
        if device_count > 1 and tuple(shape) == tuple(info.shape):
            replicated.append((f"argument{jax.tree_util.keystr(path[1:])}", size))
        if not info.donated and outputs[kind := (tuple(info.shape), info.dtype)] > 0:
            outputs[kind] -= 1
            donatable += size
    largest = sorted(replicated, key=lambda pair: -pair[1])[:3]
    return {"arguments": total, "donatable": donatable, "replicated": largest}


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    try:
        found = topologies.get_topology_desc(request["topology"], "tpu", **request["options"])
    except Exception as failure:
        outcome = {"verdict": "error", "detail": f"libtpu cannot compile for it: {failure}"}
    else:
        sys.path[:0] = request["path"]
        outcome = compile_cell(request["source"], np.array(found.devices))
    Path(sys.argv[2]).write_text(json.dumps(outcome), encoding="utf-8")
