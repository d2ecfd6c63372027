"""Answers the driver's calls for `--keep`, which copies files to the store as they are."""

from __future__ import annotations

import shutil
from pathlib import Path

from tpunb._util.memory import check_room
from tpunb.host.file_listing import Match, find_matches, list_matches
from tpunb.host.saves.store_calls import open_store
from tpunb.protocol import save_calls as calls


class KeptFiles:
    def __init__(self) -> None:
        self._matches: list[Match] = []

    def list_matches(self, call: calls.ListMatches) -> bytes | None:
        self._matches = find_matches(call.pattern)
        return list_matches(self._matches, call.compare)

    def keep(self, call: calls.KeepFiles) -> None:
        for name, piece in call.pieces.items():
            match = self._matches[piece]
            if "://" in call.folder:
                check_room(2 * match.size, "the host")  # such a store takes a file whole
                open_store(call.folder).write(name, match.path.read_bytes())
            else:
                Path(call.folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(match.path, Path(call.folder, name))
