"""What `%tpu_slice` shows: the stages and then the slice's card, or the picker."""

from __future__ import annotations

from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from tpunb.client.notebook import choices
from tpunb.client.notebook.overview import describe_slice
from tpunb.client.reserving.options import check_slice_count
from tpunb.client.slice import Slice
from tpunb.client.transfer.source_tree import list_files
from tpunb.client.transfer.sync import find_root
from tpunb.magics.commands import transfers
from tpunb.magics.display.background import show_missed_cell
from tpunb.magics.display.stage_view import StageView
from tpunb.magics.remotes import join


def reserve_and_show(shell: InteractiveShell, shape: list[str], options: dict[str, Any]) -> None:
    paths = options.pop("sync")
    _check_syncable(paths)
    with StageView(shell) as view:
        held = choices.reserve(*shape, on_stage=view.on_stage, **options)
        view.finish(held.remark or "")
    show_card(held)
    if still := [str(root) for root in held.synced if root not in map(find_root, paths)]:
        print(f"Still synced: {', '.join(still)}.")
    transfers.sync(shell, join(shell, held), paths)
    show_missed_cell(shell, held)


def show_card(held: Slice) -> None:
    from tpunb.widgets.card import SliceCard

    card = SliceCard(held)
    card.text = describe_slice(held)
    display(card)  # it polls once a browser shows it


def pick(options: dict[str, Any], typed_options: str) -> None:
    from tpunb.widgets.picker import Picker

    check_slice_count(slices := options.pop("slices"))
    _check_syncable(options["sync"])
    display(Picker(slices, options, typed_options))


def _check_syncable(paths: list[str]) -> None:
    """Before anything is reserved."""
    for path in paths:
        list_files(find_root(path))
