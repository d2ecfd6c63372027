"""The IPython magics: argument parsing and display around the client."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def register(shell: InteractiveShell) -> None:
    from tpunb.magics.analysis import AnalysisMagics
    from tpunb.magics.assistance import Assistance
    from tpunb.magics.cells import CellMagics
    from tpunb.magics.clusters import ClusterMagics
    from tpunb.magics.driver import DriverMagics
    from tpunb.magics.routing import RoutingMagics
    from tpunb.magics.slices import SliceMagics
    from tpunb.magics.transfers import TransferMagics

    if "RoutingMagics" in shell.magics_manager.registry:  # %reload_ext would hook in twice
        return
    routing = RoutingMagics(shell)
    shell.register_magics(
        SliceMagics,
        CellMagics,
        TransferMagics,
        ClusterMagics,
        DriverMagics,
        AnalysisMagics,
        routing,
    )
    Assistance(shell, lambda: routing.is_auto)
