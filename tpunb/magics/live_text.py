"""An output that holds plain text and changes in place."""

from __future__ import annotations

from IPython.display import DisplayHandle, display


class LiveText:
    def __init__(self) -> None:
        self._handle: DisplayHandle | None = None
        self._text = ""

    def show(self, text: str) -> None:
        if text == self._text:
            return
        self._text = text
        bundle = {"text/plain": text}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
