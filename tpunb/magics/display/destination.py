"""Where a slice cell's output goes: the running notebook cell, or one that has already ended."""

from __future__ import annotations

import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import clear_output, display


class Destination:
    """The cell that is running now, from its own thread."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def write(self, stream: str, text: str) -> None:
        getattr(sys, stream).write(text)

    def flush(self, stream: str) -> None:
        getattr(sys, stream).flush()

    def display(
        self, data: dict[str, Any], metadata: Any, display_id: str | None, update: bool = False
    ) -> None:
        display(data, metadata=metadata, raw=True, display_id=display_id, update=update)

    def result(self, data: dict[str, Any], metadata: Any) -> None:
        hook = self._shell.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(data, metadata)
        hook.finish_displayhook()

    def clear(self, wait: bool) -> None:
        clear_output(wait=wait)


class PinnedDestination(Destination):
    """The cell that made it, from any thread. ipykernel would choose the cell that runs then."""

    def __init__(self, shell: Any) -> None:
        self._kernel, self._parent = shell.kernel, shell.kernel.get_parent("shell")

    def write(self, stream: str, text: str) -> None:
        self._send("stream", name=stream, text=text)

    def flush(self, stream: str) -> None:
        """Nothing is buffered."""

    def display(
        self, data: dict[str, Any], metadata: Any, display_id: str | None, update: bool = False
    ) -> None:
        transient = {"display_id": display_id} if display_id else {}
        kind = "update_display_data" if update else "display_data"
        self._send(kind, data=data, metadata=metadata, transient=transient)

    def result(self, data: dict[str, Any], metadata: Any) -> None:
        self.display(data, metadata, None)

    def clear(self, wait: bool) -> None:
        self._send("clear_output", wait=wait)

    def _send(self, kind: str, **content: Any) -> None:
        self._kernel.session.send(self._kernel.iopub_socket, kind, content, parent=self._parent)


def lasting_destination(shell: InteractiveShell) -> Destination:
    return PinnedDestination(shell) if hasattr(shell, "kernel") else Destination(shell)
