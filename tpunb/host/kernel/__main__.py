"""Starts a host's kernel: `python -m tpunb.host.kernel CONNECTION_FILE EVENTS_FD SIDE_FD`."""

from __future__ import annotations

import dataclasses
import os
import signal
import sys
from pathlib import Path

from tpunb.errors import ReservationError
from tpunb.host.kernel import progress
from tpunb.host.kernel.app import create_app
from tpunb.host.kernel.interrupts import Interrupts
from tpunb.host.kernel.outbox import Outbox
from tpunb.host.kernel.side import SideChannel
from tpunb.host.startup import KernelPlan


def main(connection_file: str, events_fd: int, side_fd: int) -> None:
    # A child of a Ray actor inherits a blocked SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    for fd in (events_fd, side_fd):
        os.set_inheritable(fd, False)
    work_folder = Path(connection_file).with_name("work")
    work_folder.mkdir()
    os.chdir(work_folder)

    interrupts = Interrupts()
    outbox = Outbox(events_fd, interrupts)
    side = SideChannel(side_fd)
    app = create_app(connection_file, outbox, interrupts)
    progress.capture_tqdm(outbox)

    call_id, _, (settings,) = side.receive()
    try:
        from tpunb.host.kernel import arrays, jax_start, launches, services

        report = jax_start.start_jax(KernelPlan(**settings))
    except Exception as error:
        side.fail(call_id, ReservationError(f"{type(error).__name__}: {error}"))
        return
    arrays.describe_sharded_arrays(app.shell)
    counter = launches.LaunchCounter(outbox)
    side.serve(services.Services(app.shell.user_ns, interrupts))
    side.answer(call_id, {**dataclasses.asdict(report), "sees_launches": counter.visible})
    counter.start()
    app.start()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
