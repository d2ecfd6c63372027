"""Two fixes to Gloo, which carries an emulated slice's collectives. Both use private names."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import sys

from tpunb._util.fallback import or_warn

_FILENO_OFFSET = 112  # in glibc's FILE, on 64 bits
_UNBUFFERED = 2


def set_up(address: str) -> None:
    with or_warn(
        "With this JAX, emulated hosts' collectives listen wherever this machine's name "
        "resolves, which may not be loopback."
    ):
        _bind_to(address)
    if sys.platform == "linux":
        with or_warn("On this system, cells show Gloo's messages about its connections."):
            _silence()


def _bind_to(address: str) -> None:
    from jax._src.lib import _jax

    make = _jax.make_gloo_tcp_collectives
    if "hostname" not in (inspect.getdoc(make) or ""):  # a C++ function's only signature
        raise TypeError("make_gloo_tcp_collectives takes no hostname")
    _jax.make_gloo_tcp_collectives = functools.partial(make, hostname=address)


def _silence() -> None:
    """Gloo prints to std::cout for each device group, from several threads at once.

    The pieces interleave, so no filter could match them, and newer jaxlibs hide their std::cout.
    Every std::cout keeps the C stream that it started with, so this sends that one nowhere, and
    gives C a new one. Python's, C's and child processes' output is spared.
    """
    libc = ctypes.CDLL(None)
    stdout = ctypes.c_void_p.in_dll(libc, "stdout")
    descriptor = ctypes.c_int.from_address((stdout.value or 0) + _FILENO_OFFSET)
    if descriptor.value != 1:
        raise LookupError("its C library is not glibc")
    libc.fdopen.restype = ctypes.c_void_p
    stdout.value = libc.fdopen(1, b"w")
    libc.setvbuf(stdout, None, _UNBUFFERED, 0)
    descriptor.value = os.open(os.devnull, os.O_WRONLY)
