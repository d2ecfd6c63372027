import pytest

import tpunb
from tests.helpers import eventually
from tests.kube import api_server
from tests.standins.cloud_storage import cloud_storage


@pytest.fixture(scope="package")
def kube():
    with api_server() as kube, cloud_storage() as storage, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(kube.kubeconfig))
        with pytest.raises(tpunb.ClusterError) as kube.before_the_crd:
            tpunb.connect("ml/ray", context="admin")
        kube.install("RayCluster")
        kube.start_ray_cluster(storage)
        yield kube


@pytest.fixture
def back_to_zero(kube):
    kube.slices_started()
    yield
    assert eventually(lambda: not any(kube.replicas().values()) and not kube.worker_pods())
