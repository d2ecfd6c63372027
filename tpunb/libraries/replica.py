"""A Serve replica in front of a whole slice. Every host gets each request, one at a time."""

from __future__ import annotations

import asyncio
import math
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tpunb.driver.hosts.pool import Hosts
from tpunb.driver.lockstep.divergence import find_mismatches
from tpunb.driver.placement.reservation import Demand, Reservation, hosts_like
from tpunb.driver.placement.slice_actors import SliceActors
from tpunb.errors import TpunbError
from tpunb.hardware.inventory import Holder
from tpunb.hardware.parsing import parse_shape
from tpunb.protocol import GUARD_VARIABLE
from tpunb.protocol.host_calls import BuildModel, CallModel
from tpunb.protocol.host_events import Event, Text

_STRAGGLER_S = 10  # after the first host has answered
_WATCH_S = 2


@dataclass
class Blueprint:
    app: str
    shape: str
    build: Any  # makes the model, on each host
    owner: str
    activity_file: str  # in a folder that goes when the driver's job does


class SliceReplica:
    async def __init__(self, blueprint: Blueprint) -> None:  # type: ignore[misc]
        self._blueprint, self._turn = blueprint, asyncio.Lock()
        holder = Holder.of_job(
            f"serve-{os.getpid()}", blueprint.owner, f"Serve app {blueprint.app}"
        )
        self._reservation = Reservation(Demand(parse_shape(blueprint.shape), 1, holder))
        self._reservation.wait_s = 30
        self._hosts = Hosts(SliceActors(self._reservation), _pass_output_on)
        self._has_model = False
        self._watching = asyncio.create_task(self._end_with_the_driver())
        await self._build_model()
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
            if not self._has_model:
                if not await self._reservation.is_intact():
                    return JSONResponse(
                        {"error": "The slice was lost, and another is awaited."}, 503
                    )
                await self._build_model()
            calls = [host.link.ask(CallModel(body)) for host in self._hosts.by_index]
            started = time.monotonic()
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(calls, timeout=_STRAGGLER_S + time.monotonic() - started)
            answers = [call.result() for call in calls if not (call.cancel() or call.exception())]
            errors = [answer.text for answer in answers if answer.is_error]
            whole = len(answers) == len(calls)
            if whole and not find_mismatches([a.ledger for a in answers], range(len(calls))):
                if errors:
                    return JSONResponse({"error": errors[0]}, 400)
                return Response(answers[0].text, media_type="application/json")
            self._has_model = False
            said = "The hosts parted ways on this request, so the model starts afresh for the next."
            return JSONResponse({"error": " ".join([said, *errors[:1]])}, 500)

    async def _build_model(self) -> None:
        await self._hosts.stop()
        await self._hosts.actors.fill(_ignore_stage)
        await self._hosts.start(lambda _: {GUARD_VARIABLE: "detect"}, _ignore_stage)
        building = [h.link.ask(BuildModel(self._blueprint.build)) for h in self._hosts.by_index]
        try:
            await asyncio.gather(*building)
        except TpunbError as error:
            raise TpunbError("The model could not be made.", str(error)) from None
        self._has_model = True

    async def _keep_a_slice(self) -> None:
        """After a preemption its demand brings a slice back, whether or not requests come."""
        reservation = self._reservation
        reservation.wait_s = math.inf
        while True:
            [held] = reservation.slices
            reservation.awaited = hosts_like(held)
            while await reservation.is_intact():
                await asyncio.sleep(_WATCH_S)
            self._has_model = False
            self._hosts.actors.release()
            await reservation.acquire(_ignore_stage, again=True)

    def __del__(self) -> None:
        self._hosts.actors.release()

    async def _end_with_the_driver(self) -> None:
        """Serve's apps outlive the job that made them, and this one holds chips."""
        while Path(self._blueprint.activity_file).parent.exists():
            await asyncio.sleep(1)
        await asyncio.to_thread(serve.delete, self._blueprint.app, _blocking=False)


def _ignore_stage(name: str, detail: str) -> None:
    pass


def _pass_output_on(host: int, event: Event) -> None:
    if isinstance(event, Text):
        getattr(sys, event.stream).write(event.text)
