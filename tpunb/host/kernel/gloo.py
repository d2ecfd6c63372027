"""Two fixes to Gloo, which carries an emulated slice's collectives. Both use private names."""

from __future__ import annotations

import ctypes
import functools
import sys

from jax._src.lib import _jax

_FAILBIT = 4


def bind_to(address: str) -> None:
    """Gloo would listen wherever the machine's name resolves, which is often not loopback."""
    make = functools.partial(_jax.make_gloo_tcp_collectives, hostname=address)
    _jax.make_gloo_tcp_collectives = make


def silence() -> None:
    """Gloo prints to std::cout for each device group, from several threads at once.

    The pieces interleave, so no filter could match them. Marking the stream as failed stops
    them, and spares Python's, C's and child processes' output.
    """
    if sys.platform != "linux":
        return
    library = ctypes.CDLL("libstdc++.so.6")
    cout = ctypes.c_void_p.in_dll(library, "_ZSt4cout")
    assert cout.value is not None
    # The vtable says where the ostream's virtual base, which holds the state, starts.
    base_offset = ctypes.c_ssize_t.from_address(cout.value - 3 * ctypes.sizeof(cout)).value
    set_state = library._ZNSt9basic_iosIcSt11char_traitsIcEE8setstateESt12_Ios_Iostate
    set_state(ctypes.c_void_p(ctypes.addressof(cout) + base_offset), _FAILBIT)
