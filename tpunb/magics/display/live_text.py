"""An output that holds plain text and changes in place."""

from __future__ import annotations

import uuid

from tpunb.magics.display.destination import Destination


class LiveText:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._id: str | None = None
        self.text = ""

    def show(self, text: str) -> None:
        if text != self.text:
            self.text, exists = text, self._id is not None
            self._id = self._id or uuid.uuid4().hex
            self._destination.display({"text/plain": text}, {}, self._id, update=exists)
