import pytest

import tpunb
from tests.helpers import REPO, execute_tutorial

IN_CI = ("01", "06")  # the features of the rest have tests of their own
TUTORIALS = [
    pytest.param(path.name, marks=() if path.name.startswith(IN_CI) else pytest.mark.long)
    for path in sorted(REPO.glob("notebooks/*.ipynb"))
]


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_runs_unattended_and_releases_its_slice(name, tmp_path):
    cells = execute_tutorial(name, tmp_path)
    for cell in cells:
        failed = any(output.output_type == "error" for output in cell.outputs)
        is_tagged = "raises-exception" in cell.metadata.get("tags", [])
        assert failed == is_tagged, cell.source
    assert cells[-1].source == "%tpu_release"
    assert tpunb.connect("local").holdings() == []
