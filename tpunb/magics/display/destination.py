"""Where a slice cell's output goes: the running notebook cell, or one that has already ended."""

from __future__ import annotations

import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import clear_output, display


class Destination:
    """The cell that is running now. Until it is pinned, only that cell's thread may use it."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell, self._kernel = shell, getattr(shell, "kernel", None)
        self._parent = self._kernel and {
            "header": self._kernel.get_parent("shell").get("header", {})
        }
        self._is_pinned = False

    def pin(self) -> Destination:
        """From now on any thread can use it. ipykernel would choose the cell that runs then."""
        self._is_pinned = self._kernel is not None
        return self

    def write(self, stream: str, text: str) -> None:
        if self._is_pinned:
            self._send("stream", name=stream, text=text)
        else:
            getattr(sys, stream).write(text)

    def flush(self, stream: str) -> None:
        if not self._is_pinned:
            getattr(sys, stream).flush()

    def display(
        self, data: dict[str, Any], metadata: Any, display_id: str | None, update: bool = False
    ) -> None:
        if self._is_pinned:
            transient = {"display_id": display_id} if display_id else {}
            kind = "update_display_data" if update else "display_data"
            self._send(kind, data=data, metadata=metadata, transient=transient)
        else:
            display(data, metadata=metadata, raw=True, display_id=display_id, update=update)

    def result(self, data: dict[str, Any], metadata: Any) -> None:
        if self._is_pinned:
            self.display(data, metadata, None)
            return
        hook = self._shell.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(data, metadata)
        hook.finish_displayhook()

    def clear(self, wait: bool) -> None:
        if self._is_pinned:
            self._send("clear_output", wait=wait)
        else:
            clear_output(wait=wait)

    def _send(self, kind: str, **content: Any) -> None:
        assert self._kernel is not None
        self._kernel.session.send(self._kernel.iopub_socket, kind, content, parent=self._parent)
