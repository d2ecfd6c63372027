"""A small process that reaches the store when the kernel cannot, so that a crash costs no files.

It is not the actor, since only a kernel's environment has the packages and credentials for that.
"""

from __future__ import annotations

import asyncio
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping

from tpunb.host.calls import Caller
from tpunb.host.saves.kept_files import KeptFiles
from tpunb.host.saves.store_calls import StoreCalls
from tpunb.host.saves.working_folder import WorkingFolder
from tpunb.host.side_thread import SideThread
from tpunb.host.workspace import Workspace

# As `python -m`, without the working folder first on the path.
_LAUNCH = f"import sys; del sys.path[0]; from {__name__} import serve; serve(int(sys.argv[1]))"


def store_services(workspace: Workspace) -> list[object]:
    """What answers each StoreCall, here and in a kernel."""
    return [StoreCalls(), WorkingFolder(workspace), KeptFiles(workspace)]


class Standby(Caller):
    """The actor's end."""

    _process: subprocess.Popen[bytes]

    @classmethod
    async def start(cls, workspace: Workspace, env: Mapping[str, str]) -> Standby:
        near, far = socket.socketpair()
        with far:
            process = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, str(far.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                env=env,
                cwd=workspace.work,
            )
        _, standby = await asyncio.get_running_loop().create_unix_connection(cls, sock=near)
        standby._process = process
        return standby

    def connection_lost(self, _error: Exception | None) -> None:
        self.close("Its standby for the store has ended.")

    async def stop(self) -> None:
        self.connection_lost(None)
        self._process.kill()
        await asyncio.to_thread(self._process.wait)


def serve(fd: int) -> None:
    SideThread(fd).serve(*store_services(Workspace.of_this_kernel()))
    threading.Event().wait()  # the side thread ends the process with its socket
