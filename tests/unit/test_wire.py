import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpunb import ClusterError, TpunbError
from tpunb.client.job import cluster_package
from tpunb.protocol import messages, wire
from tpunb.protocol.values import dump_value, load_value

SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
PLAIN = st.recursive(
    SCALARS | st.complex_numbers(allow_nan=False),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner),
    max_leaves=10,
)


@given(PLAIN)
def test_plain_data_crosses_unchanged(value):
    assert repr(load_value(dump_value(value))) == repr(value)


def test_arrays_cross_and_other_objects_say_why_not():
    array = np.arange(6, dtype="int16").reshape(2, 3).T
    copy, scalar = load_value(dump_value([array, np.float32(2)]))
    np.testing.assert_array_equal(copy, array, strict=True)
    assert type(scalar) is np.float32
    with pytest.raises(TpunbError, match="range cannot cross"):
        dump_value({"a": range(3)})


@given(st.binary(max_size=40))
def test_junk_is_refused_as_malformed(data):
    with pytest.raises(ClusterError, match="Malformed message"):
        wire.decode(data, messages.Request)


def test_the_uploaded_package_is_enough_for_the_cluster(tmp_path):
    (tmp_path / "package.zip").write_bytes(cluster_package())
    with zipfile.ZipFile(tmp_path / "package.zip") as archive:
        archive.extractall(tmp_path)
    code = "import tpunb.driver.__main__, tpunb.host.kernel.__main__; print(tpunb.__file__)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.startswith(str(tmp_path))
    assert not (tmp_path / "tpunb/client").exists()


def test_loading_the_extension_imports_nothing_heavy():
    code = (
        "import sys, IPython; IPython.InteractiveShell.instance().run_line_magic('load_ext', 'tpunb');"
        "print({'ray', 'jax', 'aiohttp', 'pydantic', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
