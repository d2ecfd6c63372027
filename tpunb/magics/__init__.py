"""The IPython magics: argument parsing and display around the client."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def register(shell: InteractiveShell) -> None:
    from tpunb.magics.cells import CellMagics
    from tpunb.magics.clusters import ClusterMagics
    from tpunb.magics.slices import SliceMagics

    shell.register_magics(SliceMagics, CellMagics, ClusterMagics)
