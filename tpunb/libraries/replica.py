"""A Serve replica in front of a whole slice. Every host gets each request, one at a time."""

from __future__ import annotations

import asyncio
import json
import math
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tpunb.driver.reserve import Demand, Reservation, hosts_like
from tpunb.driver.seats import ACTOR_ENV
from tpunb.driver.step import find_mismatches
from tpunb.hardware.parsing import parse_shape
from tpunb.host import chip_files
from tpunb.host.kernel.ledger import Ledger
from tpunb.host.startup import KernelPlan, is_emulated, kernel_environment

_STRAGGLER_S = 10  # after the first host has answered
_WATCH_S = 2


@dataclass
class Blueprint:
    app: str
    shape: str
    build: Any  # makes the model, on each host
    owner: str
    activity_file: str  # in a folder that goes when the driver's job does


class _Host:
    def free_port(self, address: str) -> int:
        with socket.create_server((address, 0)) as probe:
            return int(probe.getsockname()[1])

    def start(self, plan: KernelPlan, build: bytes) -> None:
        os.environ.update(kernel_environment(plan, os.environ, os.cpu_count() or 1))
        if not is_emulated(os.environ):
            chip_files.wait_until_free(chip_files.tpu_device_files())
        from tpunb.host.kernel import jax_start, launch_hooks

        self._index, self._ledger = jax_start.start_jax(plan).process_index, Ledger()
        launch_hooks.install(self._ledger.record)
        self._model = ray.cloudpickle.loads(build)()  # only now may it use JAX

    def answer(self, body: Any) -> tuple[int, bool, str, Any]:
        try:
            ok, text = True, json.dumps(self._model(body), default=lambda array: array.tolist())
        except Exception as error:
            ok, text = False, f"{type(error).__name__}: {error}"
        return self._index, ok, text, self._ledger.summary()


class SliceReplica:
    async def __init__(self, blueprint: Blueprint) -> None:  # type: ignore[misc]
        self._blueprint, self._shape = blueprint, parse_shape(blueprint.shape)
        self._turn, self._hosts = asyncio.Lock(), list[Any]()
        holder = f"{blueprint.owner} (Serve app {blueprint.app})"
        self._reservation = Reservation(Demand(self._shape, 1, f"serve-{os.getpid()}", holder))
        self._reservation.wait_s = 30
        self._is_lost = False
        self._watching = asyncio.create_task(self._end_with_the_driver())
        await self._reservation.acquire(lambda *_: None)
        await self._start_hosts()
        self._keeping = asyncio.create_task(self._keep_a_slice())

    async def __call__(self, request: Request) -> Response:
        Path(self._blueprint.activity_file).touch()
        try:
            body = await request.json()
        except ValueError:
            return JSONResponse({"error": "The request's body must be JSON."}, 400)
        return await asyncio.shield(
            self._answer(body)
        )  # a caller who leaves must not free the turn

    async def _answer(self, body: Any) -> Response:
        async with self._turn:
            if self._is_lost or not (self._hosts or await self._reservation.is_intact()):
                return JSONResponse({"error": "The slice was lost, and another is awaited."}, 503)
            if not self._hosts:
                await self._start_hosts()
            calls = [asyncio.ensure_future(host.answer.remote(body)) for host in self._hosts]
            started = time.monotonic()
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            done, stuck = await asyncio.wait(
                calls, timeout=_STRAGGLER_S + time.monotonic() - started
            )
            answers = sorted(call.result() for call in done if not call.exception())
            errors = [text for _, ok, text, _ in answers if not ok]
            whole = len(answers) == len(calls)
            if whole and not find_mismatches([a[3] for a in answers], range(len(calls))):
                if errors:
                    return JSONResponse({"error": errors[0]}, 400)
                return Response(answers[0][2], media_type="application/json")
            for call in stuck:
                call.cancel()
            self._dismiss()
            said = "The hosts parted ways on this request, so the model starts afresh for the next."
            return JSONResponse({"error": " ".join([said, *errors[:1]])}, 500)

    async def _start_hosts(self) -> None:
        reservation = self._reservation
        [taken] = reservation.slices
        addresses = tuple(node.address for node in taken.nodes)
        self._hosts = [
            ray.remote(_Host)
            .options(
                num_cpus=0,
                resources={"TPU": node.tpus},
                runtime_env={"env_vars": {**ACTOR_ENV, "PYTHONHASHSEED": "1"}},
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.hosts_group, n),
            )
            .remote()
            for n, node in enumerate(taken.nodes)
        ]
        try:
            port = await self._hosts[0].free_port.remote(addresses[0])
            devices = self._shape.chip.devices
            plans = [
                KernelPlan(
                    n,
                    len(addresses),
                    (addresses[0], port),
                    address,
                    n,
                    addresses,
                    0,
                    1,
                    taken.chips_per_host * devices,
                    devices,
                    1,
                )
                for n, address in enumerate(addresses)
            ]
            await asyncio.gather(
                *(
                    host.start.remote(plan, self._blueprint.build)
                    for host, plan in zip(self._hosts, plans, strict=True)
                )
            )
        except RayError:
            self._dismiss()
            raise

    async def _keep_a_slice(self) -> None:
        """After a preemption its demand brings a slice back, whether or not requests come."""
        reservation = self._reservation
        reservation.wait_s = math.inf
        while True:
            [held] = reservation.slices
            reservation.awaited = hosts_like(held)
            while await reservation.is_intact():
                await asyncio.sleep(_WATCH_S)
            self._is_lost = True
            self._dismiss()
            reservation.release()
            await reservation.acquire(lambda *_: None, again=True)
            self._is_lost = False

    def _dismiss(self) -> None:
        while self._hosts:
            ray.kill(self._hosts.pop())

    def __del__(self) -> None:
        self._dismiss()
        self._reservation.release()

    async def _end_with_the_driver(self) -> None:
        """Serve's apps outlive the job that made them, and this one holds chips."""
        while Path(self._blueprint.activity_file).parent.exists():
            await asyncio.sleep(1)
        await asyncio.to_thread(serve.delete, self._blueprint.app, _blocking=False)
