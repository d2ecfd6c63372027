"""Ray 2.55, Python 3.10 and JAX 0.6.2 on the cluster, under this notebook's newer ones."""

import os

import pytest

import tpunb
from tests import stress
from tests.core import check_core
from tests.helpers import Notebook, eventually
from tests.training import CHECK, LOOPS


def test_bundles_follow_worker_ids_and_a_timeout_leaves_nothing_pending(oldest):
    with tpunb.connect(oldest.url) as cluster, cluster.reserve("4x4 v6e", idle="4s") as held:
        code = "import jax, ray, sys; print(sys.version[:4], ray.__version__[:4], jax.__version__)"
        assert held.run(code).hosts[3].stdout == "3.10 2.55 0.6.2\n"
        # Longer than the idle limit, and silent: only its launches keep it.
        held.run("import time\nf = jax.jit(abs)\nfor _ in range(60): f(1); time.sleep(0.1)")
        cluster.reserve("4x4 v6e", idle="1h")

        [group] = [group for group in oldest.groups() if len(group["bundles"]) == 4]
        workers = {
            node.node_id: node.labels.get("ray.io/tpu-worker-id") for node in oldest.api.nodes()
        }
        assert [workers[bundle["node_id"]] for bundle in group["bundles"]] == ["0", "1", "2", "3"]

        with pytest.raises(tpunb.ReservationError, match="old is held by"):
            cluster.reserve("4x4 v6e", name="second", wait="1s", on_stage=lambda *_: None)
        assert len(oldest.groups()) == 2
    assert eventually(lambda: not oldest.groups())


def test_the_core_works(oldest):
    with tpunb.connect(oldest.url) as cluster:
        held = cluster.reserve("4x4 v6e", name="shared")  # a later test releases it
        check_core(held)
        assert eventually(lambda: held.metrics()[0]["live_array_bytes"])
        held.run("import jax.numpy as jnp\nfor n in range(20): tpunb.log(half=jnp.float32(n) / 2)")
        assert held.status().last_run.series["half"].value == 9.5


def test_a_short_stress_run_is_clean(oldest):
    with tpunb.connect(oldest.url) as cluster:
        stress.check_short_run(cluster.reserve("4x4 v6e", name="shared"))


def test_a_loop_is_saved_between_two_steps_and_loads(oldest, tmp_path):
    with tpunb.connect(oldest.url) as cluster:
        held = cluster.reserve("4x4 v6e", name="shared", store=tmp_path)
        cell = held.start(f"n = steps_taken()\n{LOOPS['while']}")
        save = held.save("mid-loop")
        with pytest.raises(KeyboardInterrupt):
            cell.stop(), cell.wait()
        assert "me" in save.by_host and not {"state", "train", "optimizer"} & set(save.by_host)
        held.restart(clear=True)
        held.load("mid-loop")
        is_whole, n, total = held.run(CHECK).hosts[2].stdout.split()
        assert (is_whole, total) == ("True", "32640.0") and f"n = {n}" in save.step


def test_functions_classes_and_arrays_cross_between_pythons(oldest):
    notebook = Notebook(env={**os.environ, "TPUNB_CLUSTER": oldest.url})
    notebook.run("""%tpu_slice 4x4 v6e --name shared
import dataclasses, numpy as np
offset = np.arange(3)
@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 2
    def area(self): return self.width ** 2
class Base:
    def name(self): return "base"
class Model(Base):
    def name(self): return super().name() + "!"
def shift(by):
    return lambda x: x + by + offset, lambda x: -x
config, (f, g), model = Config(3), shift(10), Model()
exec("def hidden(): pass")
%tpu_push config f g model""")
    assert (
        notebook.run("%tpu config.area(), f(1).tolist(), g(1), model.name()").text
        == "(9, [11, 12, 13], -1, 'base!')\n"
    )
    notebook.run("%%tpu -o twice Two\ndef twice(n): return 2 * n\nclass Two: n = 2")
    assert notebook.run("twice(4), Two.n").text == "(8, 2)\n"
    assert "different Pythons, and hidden has no source" in notebook.fail("%tpu_push hidden").error
    notebook.run("%tpu_release")
    notebook.close()
