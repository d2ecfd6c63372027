"""Starting, beside ipyparallel on four hosts, from a notebook client."""

import contextlib
import statistics

import psutil
from harness import IPYPARALLEL_START, IPYPARALLEL_STOP, Notebook, alternate, private_state, report

from tpunb.clusters.emulator import lifecycle
from tpunb.clusters.emulator.record import read_record

RESERVE = "%tpu_slice 4x4 v6e --name bench"
START = IPYPARALLEL_START.format(hosts=4)


def time_load_ext():
    with contextlib.closing(Notebook()) as notebook:
        notebook.time("pass")
        return notebook.time("%load_ext tpunb")


def time_ipyparallel_start():
    with contextlib.closing(Notebook()) as notebook:
        seconds = notebook.time(START)
        notebook.time(IPYPARALLEL_STOP)
        return seconds


def time_reservation(cold):
    if cold:
        lifecycle.stop()
    with contextlib.closing(Notebook()) as notebook:
        seconds = notebook.time(f"%load_ext tpunb\n{RESERVE}")
        if not cold:
            print(f"Emulating 4x4 takes {emulator_gigabytes():.2f} GB")
            notebook.manager.restart_kernel()
            notebook.client.wait_for_ready(60)
            print(f"Reattaching takes {notebook.time(f'%load_ext tpunb{chr(10)}{RESERVE}'):.2f} s")
        notebook.time("%tpu_release")
        return seconds


def emulator_gigabytes():
    """Proportional set size, so that pages which processes share count once."""
    mark = read_record().mark
    members = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if mark in process.environ():
                members |= {process, *process.children(recursive=True)}
    total = 0
    for process in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e9


def main(rounds=2):
    print(f"%load_ext tpunb takes {statistics.median(time_load_ext() for _ in range(3)):.3f} s")
    time_reservation(cold=True)  # so that the first turn finds an emulator, whoever goes first
    starts = alternate(
        rounds,
        cold=lambda: time_reservation(cold=True),
        theirs=time_ipyparallel_start,
        warm=lambda: time_reservation(cold=False),
    )
    report("Reserve, cluster running", starts["warm"], starts["theirs"])
    report("Reserve, cold emulator", starts["cold"], starts["theirs"])


if __name__ == "__main__":
    with private_state():
        main()
