import pytest

import tpunb
from tests.helpers import eventually
from tests.kube import api_server


@pytest.fixture(scope="package")
def kube():
    with api_server() as kube, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(kube.kubeconfig))
        with pytest.raises(tpunb.ClusterError) as kube.before_the_crd:
            tpunb.connect("ml/ray", context="admin")
        kube.install("RayCluster")
        kube.start_ray_cluster()
        yield kube


@pytest.fixture
def back_to_zero(kube):
    yield
    assert eventually(lambda: not any(kube.replicas().values()) and not kube.worker_pods())
