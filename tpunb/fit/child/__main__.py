"""`python -m tpunb.fit.child REQUEST RESULT`, both JSON files."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from tpunb.fit.child.devices import compiler_devices, stand_in_devices
from tpunb.fit.child.outcome import try_cell
from tpunb.hardware.parsing import parse_shape


def answer(request: dict[str, Any]) -> dict[str, Any]:
    shape, compiles = parse_shape(request["shape"]), request["compiles"]
    try:
        devices = compiler_devices(shape) if compiles else stand_in_devices(shape)
    except Exception as error:
        return {"verdict": "error", "detail": f"libtpu cannot compile for it: {error}"}
    sys.path[:0] = request["path"]
    return try_cell(request["source"], devices, compiles=compiles)


if __name__ == "__main__":
    asked, answered = map(Path, sys.argv[1:])
    outcome = answer(json.loads(asked.read_text(encoding="utf-8")))
    answered.write_text(json.dumps(outcome), encoding="utf-8")
