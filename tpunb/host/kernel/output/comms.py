"""Widgets in a slice cell. The browser sees host 0's, and what the user does reaches every host's.

Otherwise a slider would move on one host, and the others would compute with its old value.
"""

from __future__ import annotations

import json
import sys
from collections import Counter
from typing import Any

from jupyter_client.jsonutil import json_default

from tpunb.host.kernel.output.outbox import Outbox
from tpunb.protocol.host_calls import DeliverComm
from tpunb.protocol.host_events import Clear, Comm, Display, Text


class Comms:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._cell = 0
        self._made: Counter[str] = Counter()
        self._ids: dict[str, str] = {}  # by a key that is the same on every host
        self._capturing: list[str] = []
        self._clear_is_due = False
        self.is_shown = True

    def begin_cell(self, number: int) -> None:
        self._cell = number
        self._made.clear()

    def send(self, kind: Any, content: dict[str, Any], metadata: Any, buffers: Any) -> None:
        state, key = content["data"].get("state", {}), None
        if kind == "comm_open":
            model = state.get("_model_name", "")
            self._made[model] += 1
            key = f"{self._cell} {model} {self._made[model]}"
            self._ids[key] = content["comm_id"]
        elif kind == "comm_msg" and state.keys() == {"msg_id"}:
            self._follow_output_widget(content["comm_id"], bool(state["msg_id"]))
            return
        if self.is_shown:
            text = json.dumps({**content, "metadata": metadata}, default=json_default)
            self._outbox.send_past_capture(Comm(kind, key, text, list(map(bytes, buffers or []))))

    def receive(self, manager: Any, sent: DeliverComm) -> None:
        if comm := manager.comms.get(self._ids.get(sent.key)):
            content = {"comm_id": comm.comm_id, "data": json.loads(sent.data)}
            comm.handle_msg({"content": content, "buffers": [memoryview(b) for b in sent.buffers]})

    def _follow_output_widget(self, comm_id: str, is_entered: bool) -> None:
        """A browser fills an Output widget by the order of messages, which merging changes."""
        self._outbox.flush()
        self._capturing = [other for other in self._capturing if other != comm_id]
        self._capturing += [comm_id] * is_entered
        self._outbox.capture = self._capture if self._capturing else None

    def _capture(self, event: Text | Display | Clear) -> None:
        widget = sys.modules["ipywidgets"].widgets.widget._instances[self._capturing[-1]]
        kept = () if self._clear_is_due else widget.outputs
        self._clear_is_due = event == Clear(wait=True)
        match event:
            case Text(stream, text):
                widget.outputs = (*kept, {"output_type": "stream", "name": stream, "text": text})
            case Display(bundle=bundle):
                widget.outputs = (*kept, {"output_type": "display_data", **json.loads(bundle)})
            case Clear(wait=False):
                widget.outputs = ()
