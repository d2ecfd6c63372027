"""What `%tpu_slice` shows: the stages and then the slice's card, or the picker."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from tpunb.client.notebook import choices
from tpunb.client.notebook.current import in_use
from tpunb.client.reserving.options import check_slice_count
from tpunb.client.slice import Slice
from tpunb.client.transfer.sync import SyncedFolder, find_root
from tpunb.errors import TpunbError
from tpunb.magics.display.background import show_missed_cell
from tpunb.magics.display.stage_view import StageView
from tpunb.magics.remotes import join


def reserve_and_show(shell: InteractiveShell, shape: list[str], options: dict[str, Any]) -> None:
    paths = options["sync"]
    _check_syncable(paths, options["exclude"])
    with StageView(shell) as view:
        reserve = choices.add if options.pop("add") else choices.reserve
        held = reserve(*shape, on_stage=view.on_stage, **options)
        view.finish(held.remark or "")
    show_card(held)
    if still := [str(root) for root in held.synced if root not in map(find_root, paths)]:
        print(f"Still synced: {', '.join(still)}.")
    if held is not in_use.slice:
        print(f"Direct a magic to it with --on {held.name}.")
    if paths:
        print(f"Synced {', '.join(paths)}. Changes follow before each cell.")
    join(shell, held)
    show_missed_cell(shell, held)


def show_card(held: Slice) -> None:
    from tpunb.widgets.card import SliceCard

    SliceCard(held).show()


def held_as_meant(options: dict[str, Any]) -> Slice | None:
    """The slice that a line with no shape is about, if that is held."""
    if not options["name"]:
        return None if options["add"] else choices.held_slice()
    held = choices.cluster_in_use().attach(options["name"])
    return held if isinstance(held, Slice) else None


def pick(options: dict[str, Any], typed_options: str) -> None:
    from tpunb.widgets.picker import Picker

    check_slice_count(slices := options.pop("slices"))
    _check_syncable(options["sync"], options["exclude"])
    Picker(slices, options, typed_options).show()


def _check_syncable(paths: list[str], exclude: list[str] | None) -> None:
    """Before anything is reserved."""
    if exclude and not paths:
        raise TpunbError("--exclude leaves files out of a sync.", "Add --sync PATH.")
    for path in paths:
        SyncedFolder(find_root(path), Path.cwd(), exclude or ()).check()
