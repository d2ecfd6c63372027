import os
from unittest import mock

import jax
import pytest
import ray

from tpunb.clusters.emulator.gpus import host_environment
from tpunb.host import worker_setup
from tpunb.host.kernel.startup import gloo


@pytest.mark.parametrize(("given", "visible"), [(["3", "2"], "2,3"), ([], "0,1")])
def test_a_train_worker_keeps_to_the_gpus_that_its_host_has_borrowed(monkeypatch, given, visible):
    seen = []

    def initialize(*arguments, **options):
        seen.append(os.environ["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(gloo, "set_up", lambda address: None)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: given)
    with mock.patch.dict(os.environ, host_environment(2, ["2", "3"])):
        worker_setup.set_up()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"  # as Ray Train does on every host
        jax.distributed.initialize("127.0.0.1:1", 2, 1)
    assert seen == [visible]
