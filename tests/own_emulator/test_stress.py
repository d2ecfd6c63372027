import subprocess
import sys

from tests.helpers import REPO


def test_a_short_stress_run_is_clean():
    command = [sys.executable, REPO / "benchmarks/bench_stress.py", "5", "5", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "5 of 5 Stops clean" in done.stdout, done.stdout + done.stderr
    assert (
        "cut connection: right" in done.stdout
        and "swapped collectives: OutOfStepError" in done.stdout
    )
