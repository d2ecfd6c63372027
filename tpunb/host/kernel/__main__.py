"""Starts a host's kernel: its arguments are FOLDER EVENTS_FD SIDE_FD."""

from __future__ import annotations

import dataclasses
import faulthandler
import gc
import os
import signal
import sys

from tornado.ioloop import IOLoop

from tpunb.errors import ReservationError
from tpunb.host.kernel import progress
from tpunb.host.kernel.app import create_app
from tpunb.host.kernel.guard import Guard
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
    # For when the side thread cannot run: this needs neither the GIL nor a ptrace right.
    faulthandler.register(signal.SIGUSR2, os.open(f"{folder}/stacks", os.O_WRONLY | os.O_CREAT))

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
        from tpunb.host.kernel import arrays, jax_start, launch_hooks, rescue, services

        plan = KernelPlan(**settings)
        report = jax_start.start_jax(plan)
    except Exception as error:
        side.fail(call_id, ReservationError(f"{type(error).__name__}: {error}"))
        return
    arrays.describe_sharded_arrays(app.kernel.shell)
    ledger = Ledger()
    guard = Guard(ledger, interrupts)
    interrupts.fragile_file = launch_hooks.__file__
    sees_launches = launch_hooks.install(guard.on_launch)
    served = services.Services(app.kernel, guard)
    app.kernel.after_cell = served.after_cell
    gc.freeze()
    gc.enable()

    def report_ready() -> None:
        side.serve(served, rescue.Rescue(app.kernel.shell, ledger))
        side.answer(call_id, {**dataclasses.asdict(report), "sees_launches": sees_launches})
        report_launches(ledger, host_ranges(range(plan.process_count)), outbox)

    IOLoop.current().add_callback(report_ready)
    app.start()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
