"""Against libtpu's real compiler: `make test-compiler`."""

import pytest

from tests.unit.test_fit_cells import CELLS, PRELUDE
from tpunb import parse_shape
from tpunb.fit.attempts import try_shape

# One donated argument of this many MiB on each device, changed in place.
CELL = """
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
rows = NamedSharding(Mesh(devices, "d"), P("d"))
state = jax.ShapeDtypeStruct((devices.size * {mib}, 256, 1024), "float32", sharding=rows)
jax.jit(lambda a: a + 1, donate_argnums=0).lower(state)
"""


@pytest.mark.parametrize(
    ("shape", "limit_gib"),
    [
        ("2x2x2 v4", 30.75),
        ("4x4 v5e", 15.75),
        ("2x2x2 v5p", 95.74),
        ("4x4 v6e", 31.25),
        ("2x2x1 v7x", 94.75),
    ],
)
def test_just_under_and_just_over_the_limit(shape, limit_gib):
    under, over = (
        try_shape(
            parse_shape(shape),
            CELL.format(mib=int(1024 * limit_gib) + extra),
            lambda: None,
            compiles=True,
        )
        for extra in (-512, 512)
    )
    assert (under.verdict, over.verdict) == ("fits", "out of HBM"), (under, over)
    assert (
        under.peak == pytest.approx(under.arguments, rel=0.01)
        and under.peak < under.limit < over.peak
    )


@pytest.mark.parametrize("name", [name for name in CELLS if not name.startswith("NNX")])
def test_the_compiler_takes_every_kind_of_cell_and_stays_above_the_bound(name):
    found = try_shape(parse_shape("4x4 v6e"), PRELUDE + CELLS[name][0], lambda: None, compiles=True)
    assert (found.verdict, found.warnings) == ("fits", []), found.detail
    assert found.lower_bound <= found.peak
