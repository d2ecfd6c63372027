"""Makes JAX's public functions answer as they would on the slice's first host."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
from jax.experimental import mesh_utils

_SIZES = ("axis_sizes", "axis_shapes", "mesh_shape")


class MeshError(ValueError):
    """The cell's mesh does not suit this slice, though it may suit another."""

    def __init__(self, message: str, devices_needed: int = 0) -> None:
        super().__init__(message)
        self.devices_needed = devices_needed


@contextlib.contextmanager
def as_on_slice(devices: Sequence[Any]) -> Iterator[None]:
    local = [device for device in devices if device.process_index == 0]
    answers = {
        "devices": list(devices),
        "device_count": len(devices),
        "local_devices": local,
        "local_device_count": len(local),
        "process_count": len(devices) // len(local),
        "default_backend": devices[0].platform,
    }
    with (
        mock.patch.multiple(
            jax,
            make_mesh=_meshing(jax.make_mesh, devices),
            **{name: _answering(getattr(jax, name), answer) for name, answer in answers.items()},
        ),
        mock.patch.object(
            mesh_utils, "create_device_mesh", _meshing(mesh_utils.create_device_mesh, devices)
        ),
    ):
        yield


def _answering(original: Callable[..., Any], answer: object) -> Any:
    def ask(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if "cpu" in (*args, *kwargs.values()) else answer

    return ask


def _meshing(original: Callable[..., Any], everything: Sequence[Any]) -> Any:
    takes_devices_second = original.__name__ == "create_device_mesh"

    def make(*args: Any, **kwargs: Any) -> Any:
        if takes_devices_second and len(args) > 1:
            args, kwargs = args[:1], {**kwargs, "devices": args[1]}
        if kwargs.get("devices") is None:
            kwargs["devices"] = everything
        sizes = tuple(args[0] if args else next(v for k, v in kwargs.items() if k in _SIZES))
        count = len(kwargs["devices"])
        if 0 in sizes or math.prod(sizes) > count:  # 0 is from such as `device_count() // 4`
            needed = max(math.prod(sizes), len(everything) + 1)
            raise MeshError(f"A mesh of {sizes} needs more devices than {count}.", needed)
        try:
            return original(*args, **kwargs)
        except (AssertionError, NotImplementedError) as error:
            raise MeshError(f"JAX cannot lay a mesh of {sizes} on this topology.") from error

    return make
