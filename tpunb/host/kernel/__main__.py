"""Starts a host's kernel: its arguments are FOLDER EVENTS_FD SIDE_FD."""

from __future__ import annotations

import dataclasses
import faulthandler
import gc
import os
import signal
import sys

from tornado.ioloop import IOLoop

from tpunb import fallback
from tpunb.errors import ReservationError
from tpunb.host.kernel import progress, startup_settings
from tpunb.host.kernel.app import create_app
from tpunb.host.kernel.files import Files
from tpunb.host.kernel.guard import Guard
from tpunb.host.kernel.interrupts import Interrupts
from tpunb.host.kernel.introspection import Introspection
from tpunb.host.kernel.launch_reports import report_launches
from tpunb.host.kernel.ledger import Ledger
from tpunb.host.kernel.outbox import Outbox
from tpunb.host.kernel.parcels import Parcels
from tpunb.host.kernel.reloading import Reloader
from tpunb.host.kernel.services import Services
from tpunb.host.kernel.shell import HostShell
from tpunb.host.kernel.side import SideChannel
from tpunb.host.kernel.variables import Variables
from tpunb.host.startup import DeviceReport, KernelPlan
from tpunb.host.workspace import Workspace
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
    plan, kernel, shell = KernelPlan(**settings), app.kernel, app.kernel.shell
    workspace, ledger = Workspace.of_this_kernel(), Ledger()
    guard, parcels = Guard(ledger, interrupts), Parcels(plan.address)
    services, reloader = Services(kernel, guard), Reloader(shell.user_ns, workspace.work)
    kernel.before_cell, kernel.after_cell = reloader.reload, services.after_cell
    kernel.ledger = ledger
    shell.ast_transformers.append(reloader)
    warnings: list[str] = []
    fallback.warn_through(warnings.append)
    try:
        if plan.is_ray_driver:
            from tpunb.host.kernel.ray_start import start_ray

            report, own_services = start_ray(reloader), list[object]()
        else:
            report, own_services = _start_jax(plan, shell, guard, services, reloader)
            startup_settings.watch(outbox)
    except Exception as error:
        side.fail(call_id, ReservationError(f"{type(error).__name__}: {error}"))
        return
    report = dataclasses.replace(report, warnings=warnings)
    fallback.warn_through(lambda warning: outbox.send("note", warning))
    kernel.session.comms.is_shown = report.process_index == 0
    workspace.extend_path()
    gc.freeze()
    gc.enable()

    def report_ready() -> None:
        side.serve(
            services,
            parcels,
            Variables(shell.user_ns, parcels, ledger),
            Files(workspace, parcels, reloader),
            Introspection(shell, guard.counted_threads),
            *own_services,
        )
        side.answer(call_id, dataclasses.asdict(report))
        report_launches(ledger, host_ranges(range(plan.process_count)), outbox)

    IOLoop.current().add_callback(report_ready)
    app.start()


def _start_jax(
    plan: KernelPlan, shell: HostShell, guard: Guard, services: Services, reloader: Reloader
) -> tuple[DeviceReport, list[object]]:
    from tpunb.host.kernel import arrays, device_memory, jax_start, launch_hooks, rescue

    report = jax_start.start_jax(plan)
    arrays.describe_sharded_arrays(shell, services.chip_of)
    shell.interrupts.fragile_file = launch_hooks.__file__
    report = dataclasses.replace(report, sees_launches=launch_hooks.install(guard.on_launch))
    return report, [device_memory.DeviceMemory(), rescue.Rescue(shell, guard.ledger, reloader)]


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
