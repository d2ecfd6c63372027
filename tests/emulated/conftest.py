import pytest

import tpunb
from tests.helpers import PRELUDE, Notebook
from tpunb.clusters.emulator import lifecycle


@pytest.fixture(scope="package", autouse=True)
def one_emulator():
    """These tests share the emulator that the first of them starts."""
    yield
    lifecycle.stop()


@pytest.fixture(scope="module")
def notebook():
    """A notebook that holds a 4x4 v6e, with `me` as each host's index and a sharded `x`."""
    notebook = Notebook()
    notebook.run("import tpunb\n%tpu_slice 4x4 v6e")
    notebook.run(PRELUDE)
    yield notebook
    notebook.run("%tpu_release")
    notebook.close()


@pytest.fixture(scope="module", autouse=True)
def no_slice_outlives_its_module():
    yield
    with tpunb.connect("local") as cluster:
        for holding in cluster.holdings():
            cluster.release(holding.job.name, force=True)
