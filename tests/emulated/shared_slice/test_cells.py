import re
from pathlib import Path

import pytest


def tpu(notebook, code, options=""):
    return notebook.run(f"%%tpu {options}\n{code}")


def test_four_processes_compute_together_and_say_it_once(notebook):
    cell = tpu(notebook, "print(jax.process_count(), jax.device_count(), float(x.sum()))")
    assert cell.text == "4 16 32640.0\n"  # and no Gloo chatter


def test_differing_lines_are_labelled_and_none_is_dropped(notebook):
    cell = tpu(notebook, "print('a'); print('loss', min(me, 1) / 1e9); print('b', file=sys.stderr)")
    assert cell.stdout == "a\n[host 0] loss 0.0\n[hosts 1-3] loss 1e-09\n"
    assert cell.stderr == "b\n"


def test_output_streams_and_a_slow_hosts_copy_is_not_repeated(notebook, tmp_path):
    gate = tmp_path / "gate"
    notebook.start(
        f"%%tpu\nwhile me == 3 and not os.path.exists('{gate}'): time.sleep(0.05)\nprint('hello')"
    )
    notebook.wait_for("[hosts 0-2] hello")
    gate.touch()
    cell = notebook.finish()
    assert cell.text.count("hello") == 1
    assert "host 3 repeated" in cell.stderr


def test_an_unfinished_line_shows_while_the_cell_runs(notebook, tmp_path):
    gate = tmp_path / "gate"
    wait = f"while not os.path.exists('{gate}'): time.sleep(0.05)"
    notebook.start(f"%%tpu\nprint('loading', end='')\n{wait}\nprint(' done')")
    notebook.wait_for("loading")
    gate.touch()
    assert notebook.finish().stdout.split("\r")[-1] == "loading done\n"


def test_the_last_expression_is_the_cells_result(notebook):
    [output] = tpu(notebook, "jax.device_count()").outputs
    assert (output["kind"], output["data"]) == ("execute_result", {"text/plain": "16"})
    assert tpu(notebook, "me // 2").text == "[hosts 0-1] 0\n[hosts 2-3] 1\n"
    assert tpu(notebook, "me;").text == ""


def test_a_plot_appears_once(notebook):
    cell = tpu(notebook, "import matplotlib.pyplot as plt\nplt.plot([1, 2])")
    assert ["image/png" in data for data in cell.displays] == [False, True]
    cell = tpu(notebook, "plt.plot([1, me % 2]);")
    assert (cell.stdout, len(cell.displays)) == ("[hosts 0,2]\n[hosts 1,3]\n", 2)


def test_displays_update_in_place(notebook):
    code = "from IPython.display import HTML, clear_output\nhandle = display(HTML('<b>1</b>'), display_id=True)"
    cell = tpu(notebook, f"{code}\nhandle.update(HTML('<b>2</b>'))")
    assert [data["text/html"] for data in cell.displays] == ["<b>2</b>"]
    cell = tpu(notebook, f"{code}\nhandle.update('<i>' * (me > 0))")
    assert cell.displays == [{"text/plain": "[host 0] ''\n[hosts 1-3] '<i>'"}]
    assert tpu(notebook, "print('old'); clear_output(); print('new')").text == "new\n"


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("!echo $((6 * 7))", "42\n"),
        ("n = 5\n!echo {n}", "5\n"),
        ("print(1); os.system('echo 2'); print(3)", "1\n2\n3\n"),
        ("subprocess.run(['echo', 'hi'], stdout=sys.stdout);", "hi\n"),
        ("import asyncio\nawait asyncio.sleep(0.01, 'slept')", "'slept'\n"),
        ("%env SOME_NAME=5", "env: SOME_NAME=5\n"),
        ("%%capture\nprint('hidden')", ""),
        ("jax.distributed.initialize()\njax.device_count()", "16\n"),
        ("print('é\\udc80')", "é\\udc80\n"),
        (
            "import warnings; warnings.filterwarnings('ignore', '.*fork')\n"
            "if (pid := os.fork()) == 0:\n    print('child'); os._exit(0)\nos.wait();",
            "child\n",
        ),
    ],
)
def test_cells_behave_as_in_jupyter(notebook, code, text):
    assert tpu(notebook, code).text == text


def test_hosts_share_a_hash_seed_and_run_at_normal_priority(notebook):
    assert re.fullmatch(r"-?\d+ 0\n", tpu(notebook, "print(hash('a'), os.nice(0))").text)


def test_the_line_magic_leaves_braces_to_the_hosts(notebook):
    assert notebook.run('me = 9\n%tpu --hosts 2 print(f"{me}")').text == "2\n"


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_tqdm_gives_one_bar(notebook, module):
    cell = tpu(
        notebook, f"from {module} import tqdm\nfor _ in tqdm(range(5)): time.sleep(0.03 * (me + 1))"
    )
    [bar] = cell.outputs
    assert "5/5" in bar["data"]["text/plain"]


def test_a_sharded_array_is_described_by_one_host_alone(notebook):
    # If showing it launched a collective, a lone host would hang here.
    assert " ".join(tpu(notebook, "x", "--hosts 1").text.split()) == (
        "Array(shape=(32, 8), dtype=float32, sharding=P('data') over mesh(data=16), "
        "(2, 8) = 64 B per device on 16 devices)"
    )


def test_an_error_is_one_short_traceback(notebook):
    tpu(notebook, "def bad(a):\n    return jax.numpy.dot(a, a)")
    cell = notebook.fail("%%tpu\n\nif me > 0:\n    bad(np.ones((2, 3)))")
    assert re.sub(r"In\[\d+\]", "In[]", cell.error).splitlines() == [
        "CellError: TypeError on hosts 1-3",
        "  Cell In[], line 4",
        "      bad(np.ones((2, 3)))",
        "  Cell In[], line 3, in bad",
        "      return jax.numpy.dot(a, a)",
        "  (inside jax)",
        "TypeError: dot_general requires contracting dimensions to have the same shape, got (3,) and (2,).",
        "The cell ran to its end on host 0.",
    ]  # fmt: skip


def test_errors_that_differ_only_in_message_share_a_traceback(notebook):
    error = notebook.fail("%%tpu\n%%time\nraise ValueError(me // 2)").error
    assert error.count("raise ValueError") == 1 and "line 3" in error
    assert error.endswith("[hosts 0-1] ValueError: 0\n[hosts 2-3] ValueError: 1")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("a = 1\nb = (1 +* 2)", "line 3\n      b = (1 +* 2)\n              ^\nSyntaxError: invalid syntax"),
        ("if True:\npass", "IndentationError: expected an indented block"),
        ("input('name? ')", "Nobody can answer"),
        ("import getpass; getpass.getpass()", "Nobody can answer"),
        ("%no_such_magic", "no_such_magic` not found"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("exit()", "does not end a slice"),
    ],
)  # fmt: skip
def test_other_failures_are_reported_once(notebook, code, said):
    cell = notebook.fail(f"%%tpu\n{code}")
    assert cell.text.count(said) == 1 and "on hosts 0-3" in cell.error
    assert tpu(notebook, "me < 4").text == "True\n"


def test_an_error_shows_while_other_hosts_still_run(notebook):
    notebook.start("%%tpu\nassert me != 2, 'boom'\ntime.sleep(600)")
    notebook.wait_for("Still waiting for hosts 0-1,3")
    notebook.stop()
    assert notebook.finish().text.count("AssertionError: boom") == 1


@pytest.mark.parametrize(
    "forever",
    ["time.sleep(600)", "while True: pass", "while True: print('x' * 99)", "!sleep 600", "import asyncio; await asyncio.sleep(600)"],
)  # fmt: skip
def test_stop_reaches_every_host_and_the_next_cell_runs(notebook, forever):
    notebook.start(f"%%tpu\nprint('started')\n{forever}")
    notebook.wait_for("started")
    notebook.stop()
    assert notebook.finish().error == "KeyboardInterrupt: Stopped on hosts 0-3."
    assert tpu(notebook, "float(x.sum())").text == "32640.0\n"


def test_a_host_that_ignores_stop_is_named(notebook, tmp_path):
    gate = tmp_path / "gate"
    code = f"""
if me == 1:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
print('started')
while not os.path.exists('{gate}'): time.sleep(0.05)"""
    notebook.start(f"%%tpu{code}")
    notebook.read_until(lambda cell: cell.stdout.startswith("started") or "repeated" in cell.text)
    notebook.stop()
    error = notebook.finish().error
    assert "Stopped on hosts 0,2-3" in error and "with no progress: host 1" in error
    assert "still running on host 1" in notebook.fail("%tpu 1").error
    stacks = re.sub(r"In\[\d+\]", "In[]", notebook.run("%tpu_stacks").text)
    assert stacks.startswith(
        "hosts 0,2-3:\n  idle\nhost 1:\n  Cell In[], line 5\n      while not os"
    )
    gate.touch()
    assert "Stopped on hosts 0-3" in notebook.fail("%tpu_wait").error
    assert notebook.run("%tpu 1").text == "1\n"


def test_timeout_stops_the_cell(notebook):
    cell = notebook.fail("%%tpu --timeout 0.3\ntime.sleep(600)")
    assert cell.error == "CellError: Timed out after 0.3 s. Stopped on hosts 0-3."


def test_hosts_limits_a_cell(notebook):
    assert (
        tpu(notebook, "only = me; print(only)", "--hosts 0, 2").text == "[host 0] 0\n[host 2] 2\n"
    )
    assert "NameError on hosts 1,3" in notebook.fail("%tpu only").error
    assert "This slice has hosts 0-3" in notebook.fail("%%tpu --hosts 4\n1").error


def test_runaway_output_goes_to_a_file(notebook, tmp_path):
    cell = tpu(notebook, "for n in range(40_000): print(f'{n:099}')")
    path = Path(re.search(r"goes to (\S+) on", cell.stderr)[1])
    assert 1_000_000 < len(cell.stdout) <= 2_000_000
    assert cell.stdout + path.read_text() == "".join(f"{n:099}\n" for n in range(40_000))
    notebook.run(f"tpunb.current().save_overflow('{tmp_path}/rest.log')")
    assert (tmp_path / "rest.log").read_text() == path.read_text()


def test_the_python_api_gives_each_hosts_results(notebook):
    notebook.run("""
import numpy, sys
held = tpunb.current()
result = held.run("print('all'); print(me); me * 2")
assert (result.hosts[2].stdout, result.hosts[2].value) == ("all\\n2\\n", "4")
held.push(lr=0.1, table=numpy.eye(2))
held.run("total = x.sum() * lr * table[0, 0]")
assert held.pull("total") == 3264
assert held.pull("me") == tpunb.PerHost({0: 0, 1: 1, 2: 2, 3: 3})
assert not {"jax", "ray"} & set(sys.modules)
""")
    assert "no variable 'nothing'" in notebook.fail("held.pull('nothing')").error
    assert "over the limit" in notebook.fail("held.run('#' * 2**21)").error


def test_metrics_measure_the_arrays_on_each_chip(notebook):
    tpu(
        notebook,
        "lopsided = jax.device_put(np.ones(8 << 20, 'f4'), jax.local_devices()[1])",
        "--hosts 2",
    )
    cell = notebook.run("""
import time
while (chips := tpunb.current().metrics())[9]["live_array_bytes"] < 32 << 20: time.sleep(0.1)
print([(chip["host"], chip["coords"]) for chip in chips if chip["live_array_bytes"] > 1 << 20])
print("duty_cycle" in chips[0], chips[0]["process_cpu"] is not None)
print(*tpunb.current().metrics_history("5s").findings)
""")
    assert cell.stdout.startswith("[(2, (1, 2, 0))]\nFalse True\n")
    assert "Memory is uneven: up to 32 MiB on 1 chip of host 2" in cell.stdout
    tpu(notebook, "del lopsided", "--hosts 2")
