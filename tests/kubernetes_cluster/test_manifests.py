from unittest import mock

import pytest
import yaml

from tests.helpers import tpunb_command
from tests.kube import CLUSTERS
from tpunb import parse_shape
from tpunb.clusters.kuberay.manifest import ClusterOptions, manifest_text, ray_cluster
from tpunb.clusters.kuberay.raycluster import tpu_groups
from tpunb.clusters.resolve import resolve_target
from tpunb.driver.reserve import demand_bundles
from tpunb.hardware.chips import CHIPS
from tpunb.hardware.shapes import shapes_of


@pytest.mark.parametrize("chip", CHIPS)
def test_every_generations_manifest_is_valid_and_reads_back(kube, chip):
    shapes = [*shapes_of(CHIPS[chip])[:6], shapes_of(CHIPS[chip])[-1]]
    text = manifest_text(shapes, ClusterOptions(namespace="ml", user="a: b"))
    cluster, *_ = [kube.apply(document, "&dryRun=All") for document in yaml.safe_load_all(text)]
    assert [(group.shape, group.fault) for group in tpu_groups(cluster)] == [
        (s, None) for s in shapes
    ]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--spot --service-account runner", "serviceAccountName: runner"),
        ("--flex-start --queue team", "kueue.x-k8s.io/queue-name: team"),
        (
            "--reservation mine --idle-timeout 1h",
            "--reservation-affinity specific --reservation mine",
        ),
        ("--image rayproject/ray:2.58.0-py311-tpu", "rayVersion: 2.58.0"),
    ],
)
def test_the_commands_options_give_valid_manifests(kube, options, said):
    text = tpunb_command("manifest", "2x2x2:ironwood", "--namespace", "ml", *options.split()).stdout
    assert said in text and all(
        kube.apply(document, "&dryRun=All") for document in yaml.safe_load_all(text)
    )


def test_rays_own_autoscaler_scales_the_manifest_for_the_pending_demand(kube):
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )
    from ray.autoscaler.v2.instance_manager.cloud_providers.kuberay.cloud_provider import (
        KubeRayProvider,
    )
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.common_pb2 import LabelSelectorOperator

    shapes = [parse_shape(text) for text in ("4x4 v5e", "4x4 v6e", "4x8 v6e")]
    cluster = kube.apply(
        ray_cluster(shapes, ClusterOptions(name="scaled", namespace="ml", max_slices=3))
    )
    bundles, selectors = demand_bundles(
        shapes[1], 2, resolve_target("ml/scaled").awaited_hosts(shapes[1])
    )
    kube.call("DELETE", f"{CLUSTERS}/scaled")

    within = LabelSelectorOperator.LABEL_OPERATOR_IN
    requests = [
        ResourceRequestUtil.make(
            bundle, label_selectors=[[(n, within, [v]) for n, v in selector.items()]]
        )
        for bundle, selector in zip(bundles, selectors, strict=True)
    ]
    config = AutoscalingConfig(
        _derive_autoscaling_config_from_ray_cr(cluster), skip_content_hash=True
    )
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=config.get_node_type_configs(),
            max_num_nodes=config.get_max_num_nodes(),
            resource_requests=ResourceRequestUtil.group_by_count(requests),
        )
    )
    launches = {
        launch.instance_type: launch.count
        for launch in reply.to_launch
        if launch.instance_type != "headgroup"
    }
    assert launches == {"v6e-4x4": 8}

    recorder = mock.Mock()
    recorder.get.side_effect = lambda path: (
        cluster
        if path.startswith("rayclusters")
        else {"items": [], "metadata": {"resourceVersion": "1"}}
    )
    provider = KubeRayProvider(
        "scaled", {"namespace": "ml"}, gcs_client=mock.Mock(), k8s_api_client=recorder
    )
    provider.launch(launches, "request")
    assert provider.poll_errors() == []
    assert recorder.patch.call_args.args[1] == [
        {"op": "replace", "path": "/spec/workerGroupSpecs/1/replicas", "value": 2}
    ]


def test_a_rayjob_is_valid(kube, tmp_path):
    kube.install("RayJob")
    (tmp_path / "train_it.py").write_text("print(1)")
    text = tpunb_command(
        "submit", "4x4:v6e", str(tmp_path / "train_it.py"), "--rayjob", "--namespace", "ml"
    ).stdout
    code, job = yaml.safe_load_all(text)
    assert kube.call(
        "POST", "/api/v1/namespaces/ml/configmaps?dryRun=All&fieldValidation=Strict", code
    )
    [group] = tpu_groups({"spec": kube.apply(job, "&dryRun=All")["spec"]["rayClusterSpec"]})
    assert (str(group.shape), group.replicas) == ("4x4 v6e", 1)
