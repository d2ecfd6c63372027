"""Seeded Stops and faults on two hosts. Arguments: how many Stops, faults and ipyparallel Stops."""

import collections
import contextlib
import random
import re
import sys
import time

import psutil
from harness import IPYPARALLEL_START, IPYPARALLEL_STOP, private_state

from tests.helpers import Notebook
from tests.training import CHECK, LOOPS, SETUP

CLEAN = r"True \d+ 32640.0\n"
SUMS = (
    "sums = []\nfor i in range(12):\n    {fault}\n    "
    "sums.append(float(total(x)))\nprint(set(sums))"
)
FAULTS = {
    "error on one host": "assert (me, i) != ({host}, {step})",
    "skipped collective": "if (me, i) == ({host}, {step}): continue",
    "swapped collectives": (
        "sums.append(sum(float(f(x)) for f in (total, largest)[:: -1 if (me, i) == ({host}, "
        "{step}) else 1]) - 255)"
    ),
    "killed kernel": "if (me, i) == ({host}, {step}): os.kill(os.getpid(), 9)",
    "cut connection": "time.sleep(0.03)",
}
CUT = "import tpunb; tpunb.current()._control._ws.get_extra_info('socket').shutdown(2)"


def stop_once(notebook, magic, chance):
    notebook.start(
        f"{magic}\nn = steps_taken()\nprint('started', "
        f"flush=True)\n{chance.choice(list(LOOPS.values()))}"
    )
    notebook.wait_for("started")
    time.sleep(chance.uniform(0.05, 0.4))
    started = time.monotonic()
    notebook.stop()
    notebook.finish()
    return time.monotonic() - started


def our_stops(notebook, count):
    chance, waits, clean = random.Random(0), [], 0
    for _ in range(count):
        waits.append(stop_once(notebook, "%%tpu", chance))
        if re.fullmatch(CLEAN, notebook.attempt(f"%tpu {CHECK}").text):
            clean += 1
        else:
            notebook.run(f"%tpu_restart --clear\n%tpu exec({SETUP!r})")
    print(
        f"tpunb: {clean} of {count} Stops clean; median {sorted(waits)[count // 2]:.2f} s, "
        f"worst {max(waits):.2f} s",
        flush=True,
    )
    return clean == count


def our_faults(notebook, count):
    chance, outcomes = random.Random(0), collections.Counter()
    for number in range(count):
        kind = list(FAULTS)[number % len(FAULTS)]
        code = SUMS.format(
            fault=FAULTS[kind].format(host=chance.randrange(2), step=chance.randrange(12))
        )
        if kind == "cut connection":
            notebook.run(
                f"import threading; threading.Timer({chance.uniform(0.05, 0.3)}, exec, "
                f"[{CUT!r}]).start()"
            )
        cell = notebook.attempt(f"%%tpu\n{code}")  # a hang raises
        outcomes[
            kind, cell.error_name or ("right" if cell.stdout == "{32640.0}\n" else "WRONG")
        ] += 1
        if cell.error_name in ("OutOfStepError", "HostLostError"):
            notebook.run("%tpu_restart --clear")
            notebook.run(f"%%tpu\n{SUMS_SETUP}")
    for (kind, outcome), times in outcomes.items():
        print(f"{kind}: {outcome} × {times}", flush=True)
    return not any(outcome == "WRONG" for _, outcome in outcomes)


SUMS_SETUP = (
    SETUP[: SETUP.index("optimizer =")].replace(", optax", "")
    + "total, largest = jax.jit(lambda a: a.sum()), jax.jit(lambda a: a.max())"
)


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
        stop_once(notebook, "%%px", chance)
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


def ours(stops, faults):
    with contextlib.closing(Notebook()) as notebook:
        notebook.run("%tpu_slice 2x2x2 v4")
        notebook.run(f"%%tpu\n{SETUP}")
        passed = our_stops(notebook, stops) & our_faults(notebook, faults)
        notebook.run("%tpu_release")
    return passed


if __name__ == "__main__":
    given = list(map(int, sys.argv[1:]))
    stops, faults, theirs = given + [100, 100, 20][len(given) :]
    with private_state():
        passed = not stops or ours(stops, faults)
        if theirs:
            their_stops(theirs)
    sys.exit(not passed)
