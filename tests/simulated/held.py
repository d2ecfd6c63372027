"""A real Session over simulated hosts, and a client's view of it."""

import asyncio
import contextlib
import itertools
import random

from tests.simulated.clock import run_in_virtual_time
from tests.simulated.hosts import Actors
from tpunb import parse_shape
from tpunb.driver.session import Session
from tpunb.protocol import GUARD_VARIABLE, wire
from tpunb.protocol import messages as m


class Held:
    def __init__(self, actors):
        self.actors, self.machines = actors, actors.machines
        self.session = Session(actors, "ada", "train")
        self.replies, self.events, self._ids, self._tasks = {}, [], itertools.count(), []

    def send(self, body, request_id=None):
        """A future of the reply, with the request's `id`."""
        request = m.Request(id=request_id or f"r{next(self._ids)}", body=body)
        reply = self.replies.setdefault(request.id, asyncio.Future())
        reply.id, reply.body = request.id, body

        async def handle():
            if (answer := await self.session.handle(request)) and not reply.done():
                reply.set_result(answer)

        self._tasks.append(asyncio.create_task(handle()))
        return reply

    def run(self, code, **options):
        return self.send(m.Run(code=code, **options))

    def stop(self, cell):
        return self.send(m.Interrupt(request=cell.id))

    def restart(self, keep=True):
        return self.send(m.Restart(keep=keep))

    def move_widget(self, code):
        self.session.kernels.comm_keys["slider"] = "key"
        return self.send(m.CommInput(comm_id="slider", data=code, buffers=[]))

    async def state(self):
        return (await self.send(m.GetStatus())).state

    async def follow(self):
        async for data in self.session.journal.follow(0):
            self.events.append(event := wire.decode(data, m.Event))
            reply = self.replies.get(event.request)
            if reply and not reply.done() and not isinstance(event.body, m.Output):
                reply.set_result(event.body)


@contextlib.asynccontextmanager
async def held_slice(shape="2x2x2 v4", seed=0, guard="agree", actors=None):
    held = Held(actors or Actors(parse_shape(shape), random.Random(seed)))
    following = asyncio.create_task(held.follow())
    held.holding = asyncio.create_task(held.session.run_until_ended(lambda: 1))
    assert (await held.send(m.Reserve(wait_s=0, env={GUARD_VARIABLE: guard}))).state == "ready"
    try:
        yield held
    finally:
        held.session.end_soon("the test is over")
        await held.holding
    following.cancel()
    assert not held.actors.is_held


def on_a_slice(test, guard="agree"):
    async def run():
        async with held_slice(guard=guard) as held:
            await test(held)

    return lambda: run_in_virtual_time(run())


def on_a_slice_that_only_detects(test):
    return on_a_slice(test, "detect")
