"""Starts a host's kernel: `python -m tpunb.host.kernel FOLDER EVENTS_FD SIDE_FD`."""

from __future__ import annotations

import dataclasses
import gc
import os
import signal
import sys
from pathlib import Path

from tornado.ioloop import IOLoop

from tpunb.errors import ReservationError
from tpunb.host.kernel import progress
from tpunb.host.kernel.app import create_app
from tpunb.host.kernel.interrupts import Interrupts
from tpunb.host.kernel.launch_reports import report_launches
from tpunb.host.kernel.ledger import Ledger
from tpunb.host.kernel.outbox import Outbox
from tpunb.host.kernel.side import SideChannel
from tpunb.host.startup import KernelPlan
from tpunb.hostsets import host_ranges


def main(folder: str, events_fd: int, side_fd: int) -> None:
    # A child of a Ray actor inherits a blocked SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    for fd in (events_fd, side_fd):
        os.set_inheritable(fd, False)
    work_folder = Path(folder, "work")
    work_folder.mkdir()
    os.chdir(work_folder)

    gc.disable()  # start-up makes objects that all stay, and collecting would slow it
    sys.modules["debugpy"] = None  # type: ignore[assignment]  # slow to load, and out of reach
    interrupts = Interrupts()
    outbox = Outbox(events_fd, interrupts)
    side = SideChannel(side_fd)
    app = create_app(folder, outbox, interrupts)
    del sys.modules["debugpy"]
    progress.capture_tqdm(outbox)

    call_id, _, (settings,) = side.receive()
    try:
        from tpunb.host.kernel import arrays, jax_start, launch_hooks, services

        plan = KernelPlan(**settings)
        report = jax_start.start_jax(plan)
    except Exception as error:
        side.fail(call_id, ReservationError(f"{type(error).__name__}: {error}"))
        return
    arrays.describe_sharded_arrays(app.kernel.shell)
    ledger = Ledger()
    sees_launches = launch_hooks.install(ledger.record)
    gc.freeze()
    gc.enable()

    def report_ready() -> None:
        side.serve(services.Services(app.kernel))
        side.answer(call_id, {**dataclasses.asdict(report), "sees_launches": sees_launches})
        report_launches(ledger, host_ranges(range(plan.process_count)), outbox)

    IOLoop.current().add_callback(report_ready)
    app.start()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
