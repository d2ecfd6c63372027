"""Turns a script or a notebook into the cells that a batch job runs. Pure."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tpunb.client.requirements import install_request
from tpunb.errors import TpunbError
from tpunb.hostsets import parse_hosts
from tpunb.protocol.batch import Step
from tpunb.protocol.messages import Run
from tpunb.units import parse_duration

# A job has one namespace, on the hosts, so moving a variable between the sides changes nothing.
_NOTEBOOK_PRELUDE = """
import types, tpunb
tpunb.current = lambda: types.SimpleNamespace(
    push=globals().update, pull=lambda name, host=None: globals()[name]
)
del types, tpunb
"""
_NO_OPS = "slice|connect|release|status|monitor|sync|auto|push|pull|wait|stacks"
_NOT_NEEDED = re.compile(rf"^([ \t]*)%(load_ext\s+tpunb|tpu_({_NO_OPS}))\b.*", re.MULTILINE)
_UNSUPPORTED = re.compile(r"^\s*(%%?tpu_\w+|%tpu\s+--?\w+)", re.MULTILINE)
_HEADER = re.compile(r"\s*%%(?:tpu|local)\b(?!_)(.*)\n?")
_PIP = re.compile(r"^%tpu_pip\s(.*)|^%tpu_slice\s.*--pip\s((?:(?! --).)*).*", re.MULTILINE)


def script_steps(name: str, arguments: Sequence[str]) -> list[Step]:
    code = (
        f"import runpy, sys; sys.argv = {[name, *arguments]!r}; runpy.run_path({name!r}, "
        "run_name='__main__');"
    )
    return [Step(request=Run(code=code, label="tpunb submit"))]


def notebook_steps(cells: Sequence[Any], host_count: int) -> list[Step]:
    steps = [Step(request=Run(code=_NOTEBOOK_PRELUDE))]
    for number, cell in enumerate(cells):
        if cell["cell_type"] != "code":
            continue
        source, options = cell["source"], ""
        if header := _HEADER.match(source):
            source, options = source[header.end() :], header[1]
        steps += [
            Step(request=install_request(a or b), cell=number) for a, b in _PIP.findall(source)
        ]
        moved = re.search(r"^\s*%tpu_push.*--(scatter|sharding)", source, re.MULTILINE)
        code = _NOT_NEEDED.sub(r"\1pass", re.sub(r"(?m)^%tpu_pip\s.*", "", source))
        if found := moved or _UNSUPPORTED.search(code):
            raise TpunbError(
                f"Cell {number + 1} uses {found[0].strip()}, which needs a live notebook.",
                "A job runs every cell on the hosts. Take that cell out of the copy that "
                "you submit.",
            )
        hosts, timeout = (
            re.search(rf"--{name}[= ]\s*((?:(?! -).)+)", options) for name in ("hosts", "timeout")
        )
        run = Run(
            code=re.sub(r"(?m)^([ \t]*)%tpu\s+", r"\1", code),
            hosts=parse_hosts(hosts[1], host_count) if hosts else None,
            timeout_s=parse_duration(timeout[1], "--timeout", bare_is_seconds=True)
            if timeout
            else None,
            label=f"Cell {number + 1}",
            first_line=2 if header else 1,
        )
        may_fail = "raises-exception" in cell["metadata"].get("tags", [])
        steps.append(Step(request=run, cell=number, may_fail=may_fail))
    return steps
