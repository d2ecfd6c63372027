"""Fills ipywidgets' Output here. A browser goes by the order of messages, which merging changes."""

from __future__ import annotations

import json
import sys
from typing import Any

from tpunb.host.kernel.output.origins import origin
from tpunb.protocol.host_events import Clear, Display, Text


def adopt() -> None:
    """Call it once ipywidgets is imported."""
    output = sys.modules["ipywidgets"].Output
    output.__enter__, output.__exit__ = _enter, _leave


def fill(widget: Any, event: Text | Display | Clear) -> None:
    kept = () if vars(widget).get("_clear_is_due") else widget.outputs
    widget._clear_is_due = isinstance(event, Clear) and event.wait
    match event:
        case Text(stream, text):
            if kept and kept[-1].get("name") == stream:
                kept, text = kept[:-1], kept[-1]["text"] + text
            widget.outputs = (*kept, {"output_type": "stream", "name": stream, "text": text})
        case Display(bundle=bundle):
            widget.outputs = (*kept, {"output_type": "display_data", **json.loads(bundle)})
        case Clear(wait=False):
            widget.outputs = ()


def _enter(widget: Any) -> None:
    now = origin.get()
    origin.set(now._replace(widgets=(*now.widgets, widget)))


def _leave(widget: Any, *raised: Any) -> bool:
    """As in ipywidgets, an error shows in the widget and the cell goes on. A Stop still ends it."""
    try:
        if is_error := isinstance(raised[1], Exception):
            sys.modules["IPython"].get_ipython().print_traceback(raised[1])
        sys.stdout.flush()
    finally:
        now = origin.get()
        origin.set(now._replace(widgets=now.widgets[:-1]))
    return is_error
