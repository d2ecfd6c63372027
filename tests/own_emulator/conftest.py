import pytest

from tpunb.clusters.emulator import lifecycle


@pytest.fixture(autouse=True)
def no_emulator_outlives_its_test():
    yield
    lifecycle.stop()
