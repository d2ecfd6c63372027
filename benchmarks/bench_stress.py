"""Seeded faults and Stops on four hosts. Arguments: how many faults, Stops and ipyparallel Stops."""

import contextlib
import random
import re
import statistics
import sys
import time

import psutil
from harness import IPYPARALLEL_START, IPYPARALLEL_STOP, private_state

import tpunb
from tests import stress
from tests.helpers import Notebook
from tests.training import LOOPS, SETUP


def stop_once(notebook, chance):
    loop = chance.choice(list(LOOPS.values()))
    notebook.start(f"%%px\nn = steps_taken()\nprint('started', flush=True)\n{loop}")
    notebook.wait_for("started")
    time.sleep(chance.uniform(0.05, 0.4))
    notebook.stop()
    notebook.finish()


def their_stops(count):
    """After a Stop that is not clean the engines are started afresh, as their users must."""
    chance, clean, notebook = random.Random(0), 0, None
    check = (
        "view = client[:].execute('answer = n == steps_taken(), n, float(total(x))'); "
        "view.get(5); print(*set(client[:].pull('answer').get(5)))"
    )
    for number in range(count):
        if notebook is None:
            notebook = Notebook()
            notebook.run(IPYPARALLEL_START.format(hosts=2))
            notebook.run(f"%%px\n{SETUP}")
        stop_once(notebook, chance)
        time.sleep(1)  # a cell that is sent at once is dropped
        is_clean = re.fullmatch(r"\(True, \d+, 32640.0\)\n", notebook.attempt(check).stdout)
        clean += bool(is_clean)
        if not is_clean or number == count - 1:
            children = psutil.Process(notebook.manager.provisioner.pid).children(recursive=True)
            notebook.attempt(IPYPARALLEL_STOP)
            notebook.close()
            for child in children:
                with contextlib.suppress(psutil.Error):
                    child.kill()
            notebook = None
    print(f"ipyparallel: {clean} of {count} Stops clean", flush=True)


def report(what, clean, seconds):
    if not seconds:
        return True
    times = f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s"
    print(f"tpunb: {clean} of {len(seconds)} {what} clean; {times}", flush=True)
    return clean == len(seconds)


def ours(faults, stops):
    with tpunb.connect("local") as cluster, cluster.reserve("4x4 v6e") as held:
        stress.prepare(held)
        clean, seconds = stress.run_faults(held, faults)
        print(dict(clean), flush=True)
        return report("faults", clean.total(), seconds) & report(
            "Stops", *stress.run_stops(held, stops)
        )


if __name__ == "__main__":
    given = list(map(int, sys.argv[1:]))
    faults, stops, theirs = given + [1000, 1000, 20][len(given) :]
    with private_state():
        passed = not (faults or stops) or ours(faults, stops)
        if theirs:
            their_stops(theirs)
    sys.exit(not passed)
