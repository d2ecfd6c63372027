"""Ray Train and Ray Tune, by shape."""

from __future__ import annotations

from typing import Any

from tpunb.hardware.parsing import parse_shape
from tpunb.libraries.needs import library, usable_slices


def scaling_config(shape: str, slices: int = 1) -> Any:
    """A ScalingConfig for JaxTrainer, with one worker on each host."""
    wanted = parse_shape(str(shape))
    first = usable_slices(wanted, slices)[0]
    return library("train").ScalingConfig(
        use_tpu=True,
        num_workers=first.hosts * slices,
        topology=wanted.topology,
        accelerator_type=wanted.chip.ray_accelerator_type,
        resources_per_worker={"TPU": first.nodes[0].tpus},
    )


def tune_config(shape: str, **options: Any) -> Any:
    """A TuneConfig that runs as many trials at once as there are slices, since each takes one."""
    slices = len(usable_slices(parse_shape(str(shape))))
    most = min(slices, options.pop("max_concurrent_trials", None) or slices)
    return library("tune").TuneConfig(max_concurrent_trials=most, **options)
