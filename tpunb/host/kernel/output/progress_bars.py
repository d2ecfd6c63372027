"""Turns tqdm's bars into events. Their timings differ, so as text they would never merge."""

from __future__ import annotations

import functools
import inspect
import io
import itertools
import sys
import types
from typing import Any

from tpunb.host.kernel.output.outbox import Outbox
from tpunb.protocol.host_events import Bar


class _BarSink(io.TextIOBase):
    """The file that one bar draws itself on."""

    encoding = "utf-8"
    _keys = itertools.count()

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._key = next(self._keys)

    def write(self, text: str) -> int:
        # tqdm starts each drawing with a carriage return, and draws blanks to erase itself.
        if text.startswith("\r") and len(text) > 1:
            self._outbox.send(Bar(self._key, text.strip()))
        return len(text)


def capture_tqdm(outbox: Outbox) -> None:
    try:
        import tqdm.std
    except ImportError:
        return
    original = tqdm.std.tqdm.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def draw_on_sink(*arguments: Any, **options: Any) -> None:
        options.pop("display", None)  # tqdm.notebook's own option
        call = signature.bind(*arguments, **options)
        if call.arguments.get("file") in (None, sys.stdout, sys.stderr):
            call.arguments.update(file=_BarSink(outbox), position=0, dynamic_ncols=False)
            if call.arguments.get("disable", False) is None:  # "unless this is a terminal"
                call.arguments["disable"] = False
        original(*call.args, **call.kwargs)

    tqdm.std.tqdm.__init__ = draw_on_sink
    # The notebook flavours draw widgets, one for each host. Give them the plain bar.
    for flavour in ("notebook", "autonotebook"):
        module = types.ModuleType(f"tqdm.{flavour}")
        module.__dict__.update(dict.fromkeys(["tqdm", "tqdm_notebook"], tqdm.std.tqdm))
        module.__dict__.update(dict.fromkeys(["trange", "tnrange"], tqdm.std.trange))
        sys.modules[module.__name__] = module
        setattr(tqdm, flavour, module)
