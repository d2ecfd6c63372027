"""The short core on the emulator, which has the notebook's own versions of everything."""

import pytest

import tpunb
from tests.core import check_core


@pytest.mark.long  # CI runs it on the lowest versions, and tests/external on the newest
def test_the_core_works():
    with tpunb.connect("local") as cluster, cluster.reserve("4x4 v6e", name="core") as held:
        check_core(held)
