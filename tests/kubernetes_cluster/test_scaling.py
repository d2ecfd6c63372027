"""As a user with the least RBAC, on a cluster whose TPU groups are at zero."""

import os
import signal

import pytest

import tpunb
from tests.helpers import Notebook, eventually, tpunb_command
from tests.kube import CLUSTERS
from tpunb.clusters.resolve import resolve_target

pytestmark = pytest.mark.usefixtures("back_to_zero")


@pytest.fixture
def notebook(kube):
    notebook = Notebook(env={**os.environ, "TPUNB_CLUSTER": "ml/ray"})
    yield notebook
    notebook.close()


@pytest.fixture
def no_autoscaler(kube):
    kube.call("PATCH", f"{CLUSTERS}/ray", {"spec": {"enableInTreeAutoscaling": False}})
    yield
    kube.call("PATCH", f"{CLUSTERS}/ray", {"spec": {"enableInTreeAutoscaling": True}})


def test_from_zero_to_a_cell_through_a_cut_tunnel_and_back_to_zero(kube, notebook):
    assert "dashboard" in notebook.run("%tpu_connect ml/ray").text
    assert "2x2x2 v4: 0 of 0 slices free; can scale up by 2" in notebook.run("%tpu_status").text
    cell = notebook.run("%tpu_slice 2x2x2 v4")
    assert kube.replicas()["v4-2x2x2"] == 1 and "Warning" not in cell.text
    notebook.start(
        "%%tpu\nimport jax, time\nfor n in range(20): print(n); time.sleep(0.1)\njax.device_count()"
    )
    notebook.wait_for("1\n")
    kube.kuberay.send_signal(signal.SIGUSR1)
    cell = notebook.finish()
    assert cell.stdout == "".join(f"{n}\n" for n in range(20)) and cell.text.endswith("8\n")
    notebook.run("%tpu_release")


def test_a_stock_out_is_explained_and_stop_or_a_timeout_undoes_the_growth(kube, notebook):
    notebook.start("%tpu_slice 4x4 v6e")
    notebook.wait_for("0 of 4 hosts ready; stock-out")
    [pending] = resolve_target("ml/ray").api()._list("placement_groups", "!=", "REMOVED")
    assert [bundle["unit_resources"] for bundle in pending["bundles"]] == [{"TPU": 4}] * 4
    notebook.stop()
    assert "Nothing is held" in notebook.finish().error and kube.replicas()["v6e-4x4"] == 0
    assert "came free in 1 s" in notebook.fail("%tpu_slice 4x4 v6e --wait 1s").error
    assert "1x1 v5e (up to 2 slices)" in notebook.fail("%tpu_slice 1x1 v5e --slices 3").error


def test_two_notebooks_both_get_theirs_and_a_release_spares_the_others(
    kube, notebook, no_autoscaler
):
    notebooks = [notebook, Notebook(env={**os.environ, "TPUNB_CLUSTER": "ml/ray"})]
    for each in notebooks:
        each.start("%tpu_slice 1x1 v5e")
    assert all(
        "Warning: tpunb scaled a worker group up" in each.finish().text for each in notebooks
    )
    assert kube.replicas()["v5e-1x1"] == 2
    where = "import tpunb; tpunb.current().hosts[0].slice_name"
    older, newer = sorted(
        notebooks, key=lambda each: int(each.run(where).text.strip("'\n").split("-")[-1])
    )
    newer.run("%tpu_release")
    eventually(lambda: len(kube.worker_pods()) == 1)
    assert older.run("%tpu 1 + 1").text == "2\n"
    older.run("%tpu_slice 1x1 v5e --idle 1s")  # it expires with its notebook attached
    eventually(lambda: not kube.worker_pods())
    notebooks[1].close()


def test_growth_from_a_slice_that_expired_alone_goes_with_the_next_status(kube):
    cluster = tpunb.connect("ml/ray")
    cluster.reserve("1x1 v5e", idle="3s", on_stage=lambda *_: None).detach()
    eventually(lambda: not resolve_target("ml/ray").api().live_jobs())
    assert kube.replicas()["v5e-1x1"] == 1
    assert "1x1 v5e" in tpunb_command("status", "--cluster", "ml/ray").stdout


def test_the_doctor_tries_a_slice_and_shows_no_secret(kube):
    report = tpunb_command("doctor", "ml/ray", "--slice", "2x2x2:v4")
    assert report.returncode == 0, report.stdout + report.stderr
    for subject in (
        "RBAC",
        "Operator",
        "The driver's port",
        "Collective",
        "Stop",
        "Restart",
        "Metrics",
    ):
        assert f"✓ {subject}: " in report.stdout
    assert kube.ray_token not in report.stdout + report.stderr and "user-token" not in report.stdout


def test_a_drivers_shape_scales_the_group_without_holding_it(kube, notebook):
    assert notebook.run(
        "%%tpu_driver --shape 1x1:v5e\nimport ray; ray.cluster_resources()['TPU']"
    ).text.endswith("1.0\n")
    assert "1x1 v5e: 1 of 1 slice free" in notebook.run("%tpu_status").text
    notebook.run("%tpu_release")
