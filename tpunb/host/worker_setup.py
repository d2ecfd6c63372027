"""Runs in each Ray worker of a driver's job, to give an emulated host its devices."""

from __future__ import annotations

import functools
import os
from typing import Any

from tpunb.hardware.parsing import parse_shape
from tpunb.host.startup import is_on_emulator
from tpunb.protocol import BORROWED_GPUS_VARIABLE


def set_up() -> None:
    if not is_on_emulator(os.environ):
        return
    if "TPU_TOPOLOGY" in os.environ:
        chip = os.environ["TPU_ACCELERATOR_TYPE"].rpartition("-")[0]
        shape = parse_shape(os.environ["TPU_TOPOLOGY"], chip)
        os.environ["JAX_NUM_CPU_DEVICES"] = str(shape.chips_per_host * shape.chip.devices)
    if not os.environ.keys() & {"JAX_NUM_CPU_DEVICES", BORROWED_GPUS_VARIABLE}:
        return  # the head
    os.environ["PJRT_NPROC"] = "32"
    import jax
    import ray

    from tpunb.host.kernel.startup import gloo

    gloo.set_up(ray.util.get_node_ip_address())
    initialize = jax.distributed.initialize

    @functools.wraps(initialize)
    def on_this_node_only(coordinator_address: str, *arguments: Any, **options: Any) -> None:
        if BORROWED_GPUS_VARIABLE in os.environ and (given := ray.get_gpu_ids()):
            # Ray Train has renumbered them from 0, as if this host were the whole machine.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(map(str, given)))
        options.update(
            coordinator_bind_address=coordinator_address, cluster_detection_method="deactivate"
        )
        initialize(coordinator_address, *arguments, **options)

    jax.distributed.initialize = on_this_node_only  # type: ignore[assignment]
