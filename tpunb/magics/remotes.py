"""Finds the slice or the driver that a magic is for, and joins it to this notebook."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import InteractiveShell

from tpunb.client.notebook.current import current_remote, in_use

if TYPE_CHECKING:
    from tpunb.client.remote import Remote

_joined: weakref.WeakSet[Remote] = weakref.WeakSet()


def remote_for(shell: InteractiveShell, driver: bool = False) -> Remote:
    return join(shell, current_remote(driver))


def join(shell: InteractiveShell, remote: Remote) -> Remote:
    if remote not in _joined:
        from tpunb.magics.display.comm_bridge import CommBridge

        _joined.add(remote)
        remote.side.namespace = shell.user_ns
        CommBridge(remote)
        if remote is in_use.found_again:  # before another cell takes its place
            from tpunb.magics.display.background import show_missed_cell

            show_missed_cell(shell, remote)
    return remote
