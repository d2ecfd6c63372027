"""One host's actor and its real kernel, without Ray."""

import contextlib
import itertools

from tests.helpers import free_port
from tpunb import TpunbError
from tpunb.host.actor import HostActor
from tpunb.host.startup import KernelPlan


class LoneHost:
    def __init__(self, env):
        self.actor, self._env, self._numbers = HostActor(), env, itertools.count(1)

    async def start(self):
        here = "127.0.0.1"
        plan = KernelPlan(0, 1, (here, free_port()), here, 0, (here,), 0, 1, 4, 1, 1, self._env)
        self.report = await self.actor.start_kernel(plan)
        assert not isinstance(self.report, TpunbError), self.report

    async def run(self, code):
        """Returns what it printed, with tpunb's notes."""
        cell = {"number": next(self._numbers), "label": "Cell", "first_line": 1, "profile": None}
        events = await self.actor.execute(code, {**cell, "hosts": "0"}, 1)
        while not (ends := [event for event in events if event[0] in ("done", "died")]):
            events += await self.actor.events(1)
        assert ends[0][0] == "done" and not ends[0][2], ends
        return "".join(event[-1] for event in events if event[0] in ("text", "note"))

    async def restart(self):
        """Returns the variables that were lost."""
        lost = {name: why for name, why in (await self.actor.ask("survey", {}, "")).items() if why}
        await self.actor.ask("save", list(lost))
        await self.actor.stop_kernel()
        await self.start()
        return {**lost, **await self.actor.ask("load")}


@contextlib.asynccontextmanager
async def lone_host(**env):
    host = LoneHost(env)
    try:
        await host.start()
        yield host
    finally:
        await host.actor.stop_kernel()
        host.actor._sweeper.sweep()
