"""What the guard, the monitor and tpunb as a whole cost a training loop, and memory in transfers."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import psutil
from harness import Notebook, alternate, private_state

from tests.helpers import free_port

LOOP = """
import time, jax, jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
w = jax.jit(lambda: jnp.ones((512, 512)), out_shardings=NamedSharding(Mesh(jax.devices(), "d"), P("d")))()
step = jax.jit(lambda w: (w, jnp.tanh(w[:, :128] @ jnp.ones((128, 512))).mean()))
def loop(steps=150):
    started = time.perf_counter()
    for _ in range(steps): float(step(w)[1])
    return (time.perf_counter() - started) / steps
loop(5);
"""
PLAIN = f"""
import sys, jax
from tpunb.host.kernel import gloo
gloo.bind_to("127.0.0.1"); gloo.silence()
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1], cluster_detection_method="deactivate")
{LOOP}
for _ in sys.stdin: print(loop(), flush=True)
"""
GUARD = """
import timeit
from tpunb.host.kernel.guard import Guard
from tpunb.host.kernel.ledger import Ledger
from tpunb.host.kernel.programs import Program
from tpunb.driver.step import find_mismatches
guard, program, outputs = Guard(Ledger(), None), Program("", 1, "0-1", True), [w + n for n in range(10)]
guard.begin_cell("0-1")
per_launch = timeit.timeit(lambda: guard.on_launch(program, outputs), number=100_000) / 100_000
per_cell = timeit.timeit(lambda: find_mismatches([guard.ledger.summary()] * 2, [0, 1]), number=1000) / 1000
"""


def loop_time(notebook):
    notebook.time("%tpu -o seconds seconds = loop()")
    return notebook.value("max(seconds.values())")


def peak_growth(process, work):
    before, peaks, done = process.memory_info().rss, [], threading.Event()

    def watch():
        while not done.wait(0.02):
            peaks.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    work()
    done.set()
    return (max(peaks) - before) / 2**20


def main(notebook):
    notebook.time("%load_ext tpunb\nimport tpunb\n%tpu_slice 2x2x2 v4")
    notebook.time(f"%%tpu\n{LOOP}{GUARD}")
    launch, cell = (
        notebook.value(f"tpunb.current().pull('{name}', 0)") for name in ("per_launch", "per_cell")
    )
    print(
        f"The guard takes {launch * 1e6:.1f} µs a launch with 10 outputs, and "
        f"{cell * 1e3:.2f} ms a cell"
    )

    address, env = (
        f"127.0.0.1:{free_port()}",
        {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "PJRT_NPROC": "32"},
    )
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "bufsize": 1,
        "env": env,
    }
    plain = [
        subprocess.Popen([sys.executable, "-c", PLAIN, address, str(n)], **pipes) for n in range(2)
    ]

    def plain_time():
        for process in plain:
            process.stdin.write("\n")
        return max(float(process.stdout.readline()) for process in plain)

    def monitored_time():
        notebook.time("monitor.start()")
        seconds = loop_time(notebook)
        notebook.time("monitor.stop()")
        return seconds

    notebook.time(
        "from tpunb.widgets.monitor import Monitor\nmonitor = Monitor(tpunb.current(), "
        "get_ipython()); monitor.show(); monitor.stop()"
    )
    steps = alternate(
        11, plain=plain_time, tpunb=lambda: loop_time(notebook), monitored=monitored_time
    )
    print(
        "A step takes",
        ", ".join(f"{1000 * seconds:.2f} ms {name}" for name, seconds in steps.items()),
        flush=True,
    )
    for process in plain:
        process.kill()
    notebook.time("monitor.close()")

    own = f"--job={notebook.value('tpunb.current().job_id')}"
    [driver] = [p for p in psutil.process_iter(["cmdline"]) if own in (p.info["cmdline"] or [])]
    kernel = psutil.Process(notebook.manager.provisioner.pid)
    notebook.time("import numpy as np; data = np.ones(256 << 20)")
    for magic in ("%tpu_push data", "%tpu_pull data"):
        grown = []
        here = peak_growth(
            kernel, lambda m=magic, g=grown: g.append(peak_growth(driver, lambda: notebook.time(m)))
        )
        print(
            f"{magic} of 2 GiB adds {grown[0]:.0f} MiB to the driver and {here:.0f} MiB to "
            "the notebook",
            flush=True,
        )
    notebook.time("del data\n%tpu del data")

    processes = {
        "driver": driver,
        "host": psutil.Process(
            int(notebook.value("tpunb.current().run('import os; os.getpid()').hosts[0].value"))
        ),
        "notebook": kernel,
    }
    for cells in (6000, 4000):  # the journal is full after the first round
        started = time.monotonic()
        notebook.time(f"for n in range({cells}): tpunb.current().run('n = 1')")
        sizes = ", ".join(
            f"{name} {process.memory_info().rss / 2**20:.0f}" for name, process in processes.items()
        )
        print(
            f"After {cells} more cells at {1000 * (time.monotonic() - started) / cells:.1f} "
            f"ms each, MiB: {sizes}",
            flush=True,
        )
    notebook.time("%tpu_release")


if __name__ == "__main__":
    with private_state(), contextlib.closing(Notebook()) as notebook:
        main(notebook)
