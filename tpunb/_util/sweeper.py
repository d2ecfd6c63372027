"""Ends a tree of processes when its owner lets go or dies, even by SIGKILL.

The owner starts its processes with a random mark in their environment. A small detached
process waits on a pipe from the owner. When the pipe closes, it kills the marked processes,
their descendants and whatever shares a session that they lead, and removes their folders.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

# A first folder with the one file waits for a new owner, who writes its mark in the other.
KEEP_FILE, OWNER_FILE = "keep", "owner"
_KEEP_S = 900


def new_mark() -> str:
    """The name of an environment variable. Marks nest, since each has its own name."""
    return f"TPUNB_MARK_{secrets.token_hex(8)}"


class Sweeper:
    def __init__(self, mark: str, *folders: str) -> None:
        self._sweeping = threading.Lock()
        env = {name: value for name, value in os.environ.items() if name != mark}
        # On Ray's images the only psutil is Ray's own copy.
        paths = [env.get("PYTHONPATH"), os.path.dirname(psutil.__path__[0])]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, mark, *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=env,
            start_new_session=True,
        )

    def include_session(self, leader_pid: int) -> None:
        """Also end this session's members, which catches those that cleared their environment."""
        assert self._process.stdin is not None
        os.write(self._process.stdin.fileno(), f"{leader_pid}\n".encode())

    def sweep(self) -> None:
        """End the processes now and wait until they are gone. A second call is harmless."""
        with self._sweeping:
            if self._process.returncode is None:
                self._process.communicate()


def sweep(mark: str, *folders: str, sessions: frozenset[int] = frozenset()) -> None:
    deadline = time.monotonic() + 30  # a process that holds TPU memory can take seconds to exit
    doomed: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        doomed = {process for process in doomed | find_marked(mark, sessions) if _alive(process)}
        if not doomed:
            break
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    if folders and not _is_inherited(Path(folders[0]), mark):
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def _is_inherited(folder: Path, mark: str) -> bool:
    deadline = time.monotonic() + _KEEP_S
    with contextlib.suppress(OSError):
        while True:
            is_kept = (folder / KEEP_FILE).exists()  # first: a new owner removes it
            if (folder / OWNER_FILE).read_text() != mark:
                return True
            if not is_kept or time.monotonic() > deadline:
                break
            time.sleep(0.5)
    return False


def find_marked(mark: str, sessions: frozenset[int] = frozenset()) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process not in found and (
                os.getsid(process.pid) in sessions or mark in process.environ()
            ):
                found |= {process, *process.children(recursive=True)}
    return found


def _alive(process: psutil.Process) -> bool:
    try:
        # A main thread turns zombie while the others still hold the process's devices.
        exited = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not exited
    except psutil.Error:
        return False


if __name__ == "__main__":
    # Ray kills a worker's direct children as it exits, so stop being one.
    if os.fork() == 0:
        sweep(*sys.argv[1:], sessions=frozenset(map(int, sys.stdin.read().split())))
