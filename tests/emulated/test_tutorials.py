import pytest

import tpunb
from tests.helpers import REPO, execute_tutorial


@pytest.mark.parametrize("name", sorted(path.name for path in REPO.glob("notebooks/*.ipynb")))
def test_a_tutorial_runs_unattended_and_releases_its_slice(name, tmp_path):
    cells = execute_tutorial(name, tmp_path)
    for cell in cells:
        failed = any(output.output_type == "error" for output in cell.outputs)
        is_tagged = "raises-exception" in cell.metadata.get("tags", [])
        assert failed == is_tagged, cell.source
    assert cells[-1].source == "%tpu_release"
    assert tpunb.connect("local").holdings() == []
