"""Feeds a Ray Dataset to a held slice. One reader cuts each global batch, so no row comes twice."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from tpunb._util.units import plural
from tpunb.errors import TpunbError
from tpunb.host.startup import OWNER_VARIABLE

_KEPT_EPOCHS = 4


class _Epoch:
    def __init__(self, batches: Iterator[dict[str, Any]]) -> None:
        self.batches, self.read = batches, 0
        self.waiting: dict[int, tuple[dict[str, Any], set[int]]] = {}  # with who has taken each


class _Feeder:
    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self._dataset, self._options = dataset, options
        self._epochs: dict[int, _Epoch] = {}

    def take(
        self, key: int, number: int, size: int, host: int, hosts: int, spans: list[tuple[int, int]]
    ) -> dict[str, list[Any]] | int:
        """This host's rows of a batch, or at the end the number of rows left over."""
        if key not in self._epochs:
            read = self._dataset.iter_batches(
                batch_size=size, batch_format="numpy", **self._options
            )
            self._epochs = {
                **dict(list(self._epochs.items())[-_KEPT_EPOCHS:]),
                key: _Epoch(iter(read)),
            }
        epoch = self._epochs[key]
        while epoch.read <= number:
            epoch.waiting[epoch.read] = next(epoch.batches, {}), set()
            epoch.read += 1
        batch, takers = epoch.waiting[number]
        takers.add(host)
        if len(takers) == hosts:
            del epoch.waiting[number]
        if (rows := len(next(iter(batch.values()), ()))) < size:
            return rows
        return {name: [column[a:b] for a, b in spans] for name, column in batch.items()}


def feed(dataset: Any, name: str = "default", **options: Any) -> None:
    """In a `%%tpu_driver` cell: offers a Dataset to `batches` while this driver lives.

    Args:
        dataset: A Ray Dataset whose columns are numbers, or arrays of one shape.
        name: What `batches` asks for. It replaces a dataset that was fed under that name.
        **options: For its `iter_batches`, except `batch_size` and `batch_format`.

    Example:
        feed(ray.data.range(1024), "train", local_shuffle_buffer_size=256)
    """
    import ray

    with contextlib.suppress(ValueError):
        ray.kill(ray.get_actor(*_address(name)))
    actor_name, namespace = _address(name)
    placed = ray.remote(_Feeder).options(
        name=actor_name,
        namespace=namespace,
        num_cpus=0,
        resources={"node:__internal_head__": 0.001},
    )
    _feeders[name] = placed.remote(dataset, options)
    ray.get(_feeders[name].__ray_ready__.remote())


_feeders: dict[str, Any] = {}  # an actor goes when its last handle does


def batches(
    name: str = "default", *, batch_size: int, sharding: Any = None
) -> Iterator[dict[str, Any]]:
    """In a `%%tpu` cell, on every host: reads one epoch of a dataset that `feed` offers.

    Rows that do not fill the last batch are dropped, and a note counts them.

    Args:
        name: What the dataset was fed as.
        batch_size: The rows in a batch, on all hosts together.
        sharding: A `NamedSharding` for the arrays. By default rows are split over every device.

    Yields:
        Each batch, as a dict of global JAX arrays by column.

    Raises:
        TpunbError: Nothing is fed as `name`, `batch_size` does not divide over the sharding, or
            a column holds text or ragged rows.

    Example:
        for batch in batches("train", batch_size=64):
            print(batch["id"].sum())
    """
    import jax
    import numpy as np
    import ray
    from jax.experimental import multihost_utils

    specs = jax.sharding
    sharding = sharding or specs.NamedSharding(
        specs.Mesh(jax.devices(), "data"), specs.PartitionSpec("data")
    )
    by_rows = specs.NamedSharding(sharding.mesh, specs.PartitionSpec(*sharding.spec[:1]))
    try:
        by_rows.shard_shape((batch_size,))
    except ValueError:
        raise TpunbError(
            f"A batch of {batch_size} rows does not divide over {sharding.spec}.",
            f"batch_size counts the rows on all hosts. Use a multiple of {sharding.mesh.size}.",
        ) from None
    indices: Any = by_rows.addressable_devices_indices_map((batch_size,)).values()
    spans = sorted({index[0].indices(batch_size)[:2] for index in indices})
    if not ray.is_initialized():
        ray.init("auto", log_to_driver=False, logging_level=logging.ERROR)
    try:
        feeder = ray.get_actor(*_address(name))
    except ValueError:
        raise TpunbError(
            f"No dataset is fed as {name!r}.", f"In a %%tpu_driver cell: feed(dataset, {name!r})"
        ) from None
    key = int(multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31))))

    def ask(number: int) -> Any:
        return feeder.take.remote(
            key, number, batch_size, jax.process_index(), jax.process_count(), spans
        )

    def assemble(parts: list[Any]) -> Any:
        def part(index: Any) -> Any:
            return parts[spans.index(index[0].indices(batch_size)[:2])][(slice(None), *index[1:])]

        own = sharding if parts[0].ndim >= len(sharding.spec) else by_rows
        return jax.make_array_from_callback((batch_size, *parts[0].shape[1:]), own, part)

    count, coming = 0, ask(0)
    while not isinstance(taken := ray.get(coming), int):
        coming = ask(count := count + 1)
        if odd := [column for column, parts in taken.items() if parts[0].dtype.kind in "OUS"]:
            raise TpunbError(
                f"The column {odd[0]!r} holds text or ragged rows.",
                "Drop it, or pad it to numbers.",
            )
        yield {column: assemble(parts) for column, parts in taken.items()}
    if taken:
        print(
            f"tpunb: Dropped the last {plural(taken, 'row')} of {name}: too few for a batch "
            f"of {batch_size}.",
            file=sys.stderr,
        )


def _address(name: str) -> tuple[str, str]:
    return f"feed-{name}", f"tpunb-{os.environ.get(OWNER_VARIABLE, '')}"
