"""Going out of step, and coming back from it with the variables."""

import pytest

from tests.helpers import Notebook
from tests.training import SETUP

MODEL = """
import dataclasses, random, threading, xml.dom.minidom
from flax import nnx, struct, serialization
jax.config.update("jax_default_prng_impl", "rbg")

class Box(struct.PyTreeNode):
    value: jax.Array

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    left: object

def scale():
    return factor

@jax.custom_vjp
def steep(a):
    return a
steep.defvjp(lambda a: (a, None), lambda _, slope: (slope * factor,))

@jax.checkpoint
def block(a):
    return steep(a)

def run(steps):
    global state, key, box
    for _ in range(steps):
        key, use = jax.random.split(key)
        noise = float(jax.random.normal(use)) + numbers.normal() + random.random() + float(drop(jnp.ones(9)).sum())
        state, loss = train(state, x * (scale() + noise))
        box = jax.tree.map(lambda a: a + loss, box)
    return float(box.value).hex(), float(total(state[0])).hex()

def reset():
    global state, key, box, numbers, drop
    state, key, box, numbers = fresh(), jax.random.key(0), Box(jnp.asarray(0.0)), np.random.default_rng(0)
    drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    random.seed(0)

factor, weak, half, big = 2, jnp.asarray(1.5), x.astype("bfloat16"), np.arange(1 << 18)
alias, pair = [half, big], Pair(1)
lock, counting, donated = threading.Lock(), (n for n in "ab"), fresh()
train(donated, x)
if me == 0:
    only_here = "host 0"
open("note.txt", "w").write("kept");
"""


@pytest.fixture(scope="module")
def notebook():
    notebook = Notebook()
    notebook.run("%tpu_slice 2x2x2 v4")
    notebook.run(f"%%tpu\n{SETUP}")
    yield notebook
    notebook.close()


def test_training_goes_on_bit_for_bit_after_a_stray_collective(notebook):
    notebook.run(f"%%tpu\n{MODEL}")
    uninterrupted = notebook.run("%tpu reset(); run(10)").text
    cell = notebook.fail(
        "%%tpu\nreset(); run(5)\nif me == 0:\n    stray = largest(x)\n    print(float(stray))"
    )
    assert cell.error_name == "OutOfStepError" and "%tpu_restart" in cell.error
    assert "host 0 launched" in cell.error and "→ f32[]\n    host 1 launched nothing" in cell.error
    assert notebook.fail("%tpu 1").error.startswith("OutOfStepError: This cell did not run.")
    assert "out of step" in notebook.run("%tpu_status").text and notebook.run("%tpu_stacks").text
    assert notebook.run("import tpunb; tpunb.current().pull('factor')").text == "2\n"

    lost = notebook.run("%tpu_restart").text.partition("Lost:\n")[2].splitlines()
    assert lost == [
        "  counting: cannot pickle 'generator' object",
        "  donated: it was donated or deleted",
        "  lock: cannot pickle '_thread.lock' object",
        "  stray: it was made after the hosts went out of step",
    ]
    assert notebook.run("%tpu run(5)").text == uninterrupted
    notebook.run("""%%tpu
factor = 3
assert scale() == 3 and isinstance(box, Box) and jax.tree.leaves(pair) == [1]
assert jax.grad(block)(1.0) == 3
assert alias[0] is half and alias[1] is big and half.sharding == rows and float(half.max()) == 255
assert weak.weak_type and not weak.committed and big[-1] == (1 << 18) - 1
assert list(serialization.to_state_dict(box)) == ["value"] and xml.dom.minidom
assert ("only_here" in dir()) == (me == 0) and open("note.txt").read() == "kept"
assert jax.config.jax_default_prng_impl == "rbg"
del Box, box, drop, nnx, struct, serialization, xml
""")
    assert "return factor" in notebook.fail("%tpu del factor; scale()").error


def test_a_snapshot_that_fails_leaves_the_kernels_alone(notebook):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1)); os.getpid()"
    pids = notebook.run(f"%tpu {limit.format('100 if me else -1')}").text
    error = notebook.fail("%tpu_restart").error
    assert "nothing was restarted" in error and "On host 1: OSError" in error
    assert notebook.run(f"%tpu {limit.format(-1)}").text == pids


def test_swapped_collectives_are_caught_and_their_results_are_not_restored(notebook):
    code = "early = total(x)\na, b = [f(x) for f in (total, largest)[:: 1 if me else -1]]\nnumber = float(a)"
    error = notebook.fail(f"%%tpu\n{code}").error
    assert "After 1 launch in step" in error and "the programs differ" in error
    text = notebook.run("%tpu_restart").text
    assert "a, b: it was made after" in text and "number: the cell that went out of step" in text
    assert notebook.run("%tpu float(early), float(total(x))").text == "(32640.0, 32640.0)\n"


def test_an_error_on_one_host_ends_the_cell_and_edits_reach_what_is_restored(notebook, tmp_path):
    source = (
        "import jax\nRATE = {0}\n@jax.jit\ndef jitted(): return {0}\n"
        "def make():\n    def step(): return RATE + {0}\n    return jax.jit(step)"
    )
    (tmp_path / "edited.py").write_text(source.format(1))
    notebook.run(f"%tpu_sync {tmp_path}\n%tpu from edited import *; made = make()")
    code = "for i in range(10**9):\n    assert (me, i) != (1, 5), 'boom'\n    state, loss = train(state, x)"
    error = notebook.fail(f"%%tpu\n{code}").error
    assert error.startswith("OutOfStepError") and "AssertionError: boom" in error
    assert "loss, state: it was" in notebook.run("%tpu_restart").text
    assert notebook.run("%tpu float(total(x))").text == "32640.0\n"
    (tmp_path / "edited.py").write_text(source.format(2))
    assert notebook.run("%tpu RATE, int(jitted()), int(made())").text == "(2, 2, 4)\n"
