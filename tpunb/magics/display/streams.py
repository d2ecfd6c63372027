"""Writes a cell's merged text to the notebook's stdout and stderr."""

from __future__ import annotations

from tpunb._util.hostsets import label_lines
from tpunb.magics.display.destination import Destination


class StreamWriter:
    """Can show a line that is still open, and later replace it with its final form."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._stream = "stdout"
        self._draft = ""
        self._mid_line = False

    def write(self, stream: str, text: str, label: str = "") -> None:
        if label and self._mid_line:
            self.end_line()
        text = label_lines(text, label)
        self._replace_draft(stream, text)
        self._mid_line = not text.endswith("\n")

    def draft(self, stream: str, text: str) -> None:
        self.end_line()
        self._replace_draft(stream, text)
        self._draft = text

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            self._put("\n")

    def flush(self) -> None:
        self._destination.flush(self._stream)

    def before_display(self) -> None:
        self._replace_draft(self._stream, "")
        self._mid_line = False  # a display starts a new block anyway

    def _replace_draft(self, stream: str, text: str) -> None:
        draft, self._draft = self._draft, ""
        if stream == self._stream and text.startswith(draft):
            text = text[len(draft) :]
        elif draft:
            self._put(f"\r{' ' * len(draft)}\r")
        if stream != self._stream:
            self.flush()  # or the kernel's two buffers would reorder them
            self._stream = stream
        self._put(text)

    def _put(self, text: str) -> None:
        if text:
            self._destination.write(self._stream, text)
