import os
import signal
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.helpers import eventually
from tpunb.magics.display import stopping
from tpunb.widgets.picture import extremes


@given(
    arrays(
        float, st.tuples(st.integers(1, 60), st.just(2)), elements=st.floats(0, 9) | st.just(np.nan)
    )
)
def test_the_saved_picture_keeps_each_chips_peak_and_dip(values):
    times, kept = extremes(np.arange(len(values)), values, 8)
    assert len(kept) == len(times) <= 8
    for extreme in (np.fmax, np.fmin):
        assert np.array_equal(extreme.reduce(kept), extreme.reduce(values), equal_nan=True)


def test_stop_is_acknowledged_before_the_undoing_ends_and_shows_no_traceback(request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    shown, session = (
        [],
        types.SimpleNamespace(send=lambda *sent, **_: shown.append(sent[2]["data"])),
    )
    kernel = types.SimpleNamespace(session=session, iopub_socket=None, get_parent=lambda _: {})

    @stopping.without_traceback
    def magic():
        with stopping.acknowledging_stop(types.SimpleNamespace(kernel=kernel)):
            try:
                os.kill(os.getpid(), signal.SIGINT)
                eventually(lambda: False)
            finally:
                eventually(lambda: shown == [{"text/plain": "Stopping…"}])

    with pytest.raises(KeyboardInterrupt) as raised:
        magic()
    assert len(raised.value._render_traceback_()) == 1 and shown[-1] == {"text/plain": ""}
