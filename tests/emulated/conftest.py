import pytest

from tests.helpers import release_all
from tpunb.clusters.emulator import lifecycle


@pytest.fixture(scope="package", autouse=True)
def one_emulator():
    """These tests share the emulator that the first of them starts."""
    yield
    lifecycle.stop()


@pytest.fixture(scope="module", autouse=True)
def no_slice_outlives_its_module():
    yield
    release_all()
