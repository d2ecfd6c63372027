"""A session's saves. One exists from the moment that its record is written, which is done last.

`catalog/ID.begun` is written first and deleted last, so that whatever a killed process leaves in
`data/ID` is found and cleared away.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from tpunb.errors import SaveError
from tpunb.protocol.saves import AUTOMATIC, FORMAT, Save, age_order, save_id
from tpunb.store.files import Files

KEPT_AUTOMATIC = 2


class Catalog:
    def __init__(self, folder: str) -> None:
        self._files = Files(folder)

    def saves(self) -> list[Save]:
        """Oldest first."""
        return sorted(filter(None, map(self._read, self._ids(".json"))), key=age_order)

    def begin(self, name: str | None, at: float) -> str:
        saves = self.saves()
        self.delete(set(self._ids(".begun")) - {save.id for save in saves})
        # Another cluster's clock may be ahead, and this save must still be the newest.
        new = save_id(name, max([at, *(save.at + 0.002 for save in saves)]))
        self._files.write(f"catalog/{new}.begun", b"")
        return new

    def commit(self, save: Save) -> None:
        if self._files.read(f"catalog/{save.id}.begun") is None:
            raise SaveError("Another slice of this name saves to the same store, and cleared it.")
        self._files.write(f"catalog/{save.id}.json", save.model_dump_json(indent=1).encode())
        self.delete(outdated(self.saves(), save))

    def delete(self, ids: Iterable[str]) -> None:
        for doomed in ids:
            self._files.write(f"catalog/{doomed}.json", None)
            self._files.delete_folder(f"data/{doomed}")
            self._files.write(f"catalog/{doomed}.begun", None)

    def _ids(self, suffix: str) -> list[str]:
        names = self._files.names_in("catalog")
        return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]

    def _read(self, found: str) -> Save | None:
        if (data := self._files.read(f"catalog/{found}.json")) is None:
            return None
        try:
            if (version := json.loads(data)["format"]) != FORMAT:
                return Save(id=found, damage=f"it has format {version}, which needs a newer tpunb")
            if (save := Save.model_validate_json(data)).id == found and save.hosts:
                return save
        except (ValueError, KeyError, TypeError):
            pass
        return Save(id=found, damage="its record is damaged")


def data_folder(folder: str, found: str) -> str:
    return f"{folder}/data/{found}"


def outdated(saves: Sequence[Save], new: Save) -> list[str]:
    earlier = [save for save in saves if save.id != new.id]
    if not new.is_automatic:
        return [save.id for save in earlier if save.name == new.name]
    own = [s for s in earlier if s.is_automatic and not s.damage and s.id not in new.others]
    # After an error a variable can be left donated, and the last save of it is then precious.
    fuller = [save.id for save in own if new.left_out.keys() & save.variables]
    spared = {new.partly_loaded, *fuller[-1:]}
    return [save.id for save in own[: 1 - KEPT_AUTOMATIC] if save.id not in spared]


def to_wake_from(saves: Sequence[Save]) -> Save | None:
    """The newest automatic one, or a named one that its session made after it."""
    if not (newest := next((save for save in reversed(saves) if save.is_automatic), None)):
        return None
    later = saves[saves.index(newest) :]
    return next((s for s in reversed(later) if newest.id not in s.others and not s.damage), newest)


def find(saves: Sequence[Save], name: str | None) -> Save:
    """The newest of that name, or of all."""
    if matching := _called(saves, name):
        return matching[-1]
    names = ", ".join(save.name for save in saves[-20:])
    raise SaveError(
        f"This session has no save{f' called {name}' if name else ''}.",
        f"It has: {names}." if names else "%tpu_save NAME makes one.",
    )


def ids_called(saves: Sequence[Save], names: Iterable[str]) -> list[str]:
    """Raises if one of the names has no save."""
    return [save.id for name in names if find(saves, name) for save in _called(saves, name)]


def _called(saves: Sequence[Save], name: str | None) -> list[Save]:
    return [s for s in saves if name in (None, s.name, AUTOMATIC if s.is_automatic else None)]
