"""Stop ends a loop at one step on every host, with the state intact."""

import random
import re
import time

import pytest

from tests.training import CHECK, LOOPS, SETUP


@pytest.fixture(scope="module", autouse=True)
def model(notebook):
    notebook.run(f"%%tpu\n{SETUP}")


def stop(notebook, code, after_s=0.3):
    notebook.start(f"%%tpu\nn = steps_taken()\nprint('started')\n{code}")
    notebook.wait_for("started")
    time.sleep(after_s)
    notebook.stop()
    return notebook.finish()


def assert_clean(notebook):
    assert re.fullmatch(r"True \d+ 32640.0\n", notebook.run(f"%tpu {CHECK}").text)


@pytest.mark.parametrize("form", LOOPS)
def test_seeded_stops_are_clean(notebook, form):
    chance = random.Random(form)
    for _ in range(2):
        error = stop(notebook, LOOPS[form], chance.uniform(0, 0.5)).error
        assert re.fullmatch(
            r"KeyboardInterrupt: Stopped on hosts 0-3 after the step with [^;]+", error
        )
        assert_clean(notebook)


def test_a_loop_in_an_imported_module_runs_its_finally(notebook, tmp_path):
    (tmp_path / "trainer.py").write_text(
        "def fit(g):\n    try:\n        for step in range(10**9):\n"
        "            g['state'], _ = g['train'](g['state'], g['x'])\n            g['n'] += 1\n"
        "    finally:\n        print('sum', float(g['total'](g['x'])), 'at', step)\n"
    )
    notebook.run(f"%tpu sys.path.append('{tmp_path}'); import trainer")
    cell = stop(notebook, "trainer.fit(globals())")
    step = re.fullmatch(r"started\nsum 32640.0 at (\d+)\n", cell.stdout)[1]
    assert f"with step = {step} ({tmp_path}/trainer.py, line 4)" in cell.error
    assert_clean(notebook)


def test_timeout_stops_a_function_from_an_earlier_cell(notebook):
    body = LOOPS["while"].replace("\n", "\n    ")
    notebook.run(f"%%tpu\nn = steps_taken()\ndef fit():\n    global state, n\n    {body}")
    error = notebook.fail("%%tpu --timeout 0.5\nfit()").error
    assert "Timed out after 0.5 s. Stopped on hosts 0-3 after the step with n = " in error
    assert_clean(notebook)


def test_a_loop_without_collectives_leaves_one_step_in_every_shard(notebook):
    notebook.run("%tpu bump = jax.jit(lambda a: a + 1); y = bump(x * 0); bump(y);")
    stop(notebook, "while True:\n    time.sleep(0.001 * me)\n    y = bump(y)")
    assert notebook.run("%tpu bool(y.min() == y.max())").text == "True\n"


def test_a_cell_that_has_left_its_loop_is_interrupted(notebook):
    error = stop(notebook, "for _ in range(3): float(total(x))\ntime.sleep(600)", 0.1).error
    assert error == "KeyboardInterrupt: Stopped on hosts 0-3."
    assert_clean(notebook)


def test_a_stop_that_python_swallows_comes_again(notebook):
    slow = "class Slow:\n    def __del__(self): time.sleep(600 * (me == 2))\n"
    cell = stop(notebook, f"{slow}Slow()\ntime.sleep(600)")
    assert (cell.error, cell.stderr) == ("KeyboardInterrupt: Stopped on hosts 0-3.", "")


def test_a_second_stop_interrupts_at_once(notebook):
    notebook.run("%tpu n = steps_taken()")
    handled = "try:\n    while True: float(total(x))\nexcept KeyboardInterrupt:\n    print('caught'); time.sleep(600)"
    notebook.start(f"%%tpu --timeout 0.3\n{handled}")
    notebook.wait_for("caught")
    notebook.wait_for("Stop again to interrupt at once")
    notebook.stop()
    assert "no progress" not in notebook.finish().error
    assert_clean(notebook)


def test_a_second_stop_ends_a_cell_that_caught_a_plain_interrupt(notebook):
    handled = "try:\n    print('started'); time.sleep(600)\nexcept KeyboardInterrupt:\n    print('caught'); time.sleep(600)"
    notebook.start(f"%%tpu\n{handled}")
    notebook.wait_for("started")
    notebook.stop()
    notebook.wait_for("caught")
    notebook.wait_for("Stop again to interrupt at once")
    notebook.stop()
    assert notebook.finish().error == "KeyboardInterrupt: Stopped on hosts 0-3."


def test_clearing_up_after_a_failed_cell_is_no_part_of_the_next_ones_timeout(notebook):
    # As in a kernel with many libraries loaded, the next full collection is slow.
    notebook.fail(
        "%%tpu\nimport gc\ndef slowly(phase, info):\n    if info['generation'] == 2:\n"
        "        gc.callbacks.remove(slowly); time.sleep(3)\ngc.callbacks.append(slowly)\n1 / 0"
    )
    error = notebook.fail("%%tpu --timeout 1\nfor step in range(10**9): float(total(x))").error
    assert "Timed out after 1 s. Stopped on hosts 0-3 after the step with step = " in error


@pytest.mark.parametrize(
    "disarming",
    [
        "signal.signal(signal.SIGINT, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})",
    ],
    ids=["ignored", "blocked"],
)
def test_an_earlier_cell_cannot_disarm_stop(notebook, disarming):
    notebook.run(f"%tpu {disarming}")
    notebook.start("%%tpu\nprint('started'); time.sleep(600)")
    notebook.wait_for("started")
    notebook.stop()
    assert notebook.finish().error == "KeyboardInterrupt: Stopped on hosts 0-3."


def test_a_host_that_ignores_stop_is_named_and_launches_nothing_alone(notebook, tmp_path):
    gate = tmp_path / "gate"
    deaf = "if me == 3: signal.signal(signal.SIGINT, signal.SIG_IGN)"
    wait = f"while me == 3 and i == 3 and not os.path.exists('{gate}'): time.sleep(0.05)"
    cell = stop(notebook, f"{deaf}\nfor i in range(10**9):\n    {wait}\n    float(total(x))")
    assert "with no progress: host 3" in cell.error
    gate.touch()
    assert "Stopped on hosts 0-3 before launching" in notebook.fail("%tpu_wait").error
    assert_clean(notebook)


def test_gradient_accumulation_is_finished_and_the_epoch_is_said_not_to_be(notebook):
    body = "state, loss = train(state, x); n += 1"
    short = f"for epoch in range(9):\n  for step in range(10**9):\n    for micro in range(4): total(x)\n    {body}"
    error = stop(notebook, short).error
    assert re.search(r"0-3 after the step with epoch = 0, step = \d+, n = \d+ \(", error), error
    assert error.endswith("which leaves the outer step unfinished.")
    assert notebook.run("%tpu micro").text == "3\n"
    assert_clean(notebook)


@pytest.mark.parametrize(
    "code",
    [
        "if me == 0: print(float(jnp.exp(loss)), jnp.ones(3).sum(), x + 1)",
        "float(total(x)); 1 / 0",
        "float(total(x)); assert me != 1",
        "if me == 2: jax.clear_caches()\nfloat(total(x))",
        "with jax.debug_nans(True): float(total(x))",
        "pair = NamedSharding(Mesh(np.array(jax.devices()[:8]), ('d',)), P('d'))\n"
        "if me < 2: float(jax.make_array_from_callback((8,), pair, lambda _: np.ones(1)).sum())",
    ],
)
def test_no_false_alarm(notebook, code):
    assert notebook.attempt(f"%%tpu\n{code}").error_name in ("", "CellError")
    assert notebook.run("%tpu float(total(x))").text == "32640.0\n"


def test_a_waiting_cell_says_where_the_slow_host_is(notebook):
    notebook.start("%%tpu\nif me == 1:\n    time.sleep(600)")
    assert "No progress" in notebook.wait_for("line 3\n      time.sleep(600)").text
    notebook.stop()
    assert notebook.finish().error == "KeyboardInterrupt: Stopped on hosts 0-3."
