"""The slice's hosts as the driver sees them: actors, their kernels and their event streams."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tpunb.driver.reserve import OnStage, Reservation
from tpunb.errors import HostLostError, ReservationError, TpunbError
from tpunb.hardware.inventory import ClusterSlice, Node
from tpunb.hardware.layout import chip_layout, chip_number
from tpunb.host.actor import HostActor, HostFacts
from tpunb.host.output import Batch
from tpunb.host.startup import DeviceReport, KernelPlan
from tpunb.hostsets import group_hosts, name_hosts
from tpunb.protocol.messages import HostInfo
from tpunb.units import format_duration, plural

HostEvent = list[Any]
OnEvents = Callable[[int, list[HostEvent]], None]

ACTOR_ENV = {
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",
    "RAY_worker_niceness": "0",
    # The sweeper ends the kernel, and needs it alive to find what its cells started.
    "RAY_kill_child_processes_on_worker_exit": "0",
}
_PACKAGES = {"jax": "jax[tpu]", "libtpu": "jax[tpu]", "ipykernel": "ipykernel"}
_ACTORS_S = 700  # Ray gives a runtime env's installs 600 s
_JAX_S = 330  # JAX gives its peers 300 s
_HINT_AFTER_S = 30
_POLL_S = 1.0
_FLOOD_CHARS = 1 << 16


@dataclass
class _Seat:
    """A bundle of the placement group, and the actor in it."""

    bundle: int
    slice_index: int
    taken: ClusterSlice
    worker_id: int
    actor: Any = None
    emulated: bool = False

    @property
    def node(self) -> Node:
        return self.taken.nodes[self.worker_id]

    def __str__(self) -> str:
        return f"worker {self.worker_id} of {self.taken.name}"


@dataclass
class Host:
    info: HostInfo
    actor: Any
    sees_launches: bool
    last_heard: float = field(default_factory=time.monotonic)
    next_batch: int = 0
    early_batches: dict[int, list[HostEvent]] = field(default_factory=dict)


class Hosts:
    def __init__(self, reservation: Reservation, on_events: OnEvents) -> None:
        self._reservation = reservation
        self._on_events = on_events
        self._seats: list[_Seat] = []
        self._readers: set[asyncio.Task[object]] = set()
        self._hash_seed = secrets.randbelow(2**32 - 1) + 1
        self.by_index: list[Host] = []

    async def seat(self, on_stage: OnStage) -> bool:
        """Starts the actors unless they are there. Returns whether they are new."""
        if self._seats:
            return False
        await self._start_actors(on_stage)
        return True

    async def start(self, env: Mapping[str, str], on_stage: OnStage) -> None:
        stage = f"Starting JAX on {plural(len(self._seats), 'host')}"
        first = self._seats[0]
        port = await self._on_seat(first, first.actor.free_port.remote(first.node.address))
        starts = [
            seat.actor.start_kernel.remote(self._plan(seat, (first.node.address, port), env))
            for seat in self._seats
        ]
        hint = "hosts wait for one another; a firewall or a missing TPU webhook can block them"
        reports = await self._all(starts, stage, hint, _JAX_S, on_stage)
        self.by_index = _order_by_process_index(self._seats, reports)
        for host in self.by_index:
            self._start_reader(self._pump(host))
        self.tell(range(len(self.by_index)), "name_chips", _chips_by_device(first, self.by_index))

    async def stop(self) -> None:
        """Ends every kernel and what its cells started. Forgets the actors if one is gone."""
        for reader in self._readers:
            reader.cancel()
        stops = [seat.actor.stop_kernel.remote() for seat in self._seats]
        try:
            await asyncio.wait_for(asyncio.gather(*stops), 35)
        except (RayError, asyncio.TimeoutError):
            self.dismiss()

    def last_request(self) -> float:
        """When Serve last had one, by the wall clock."""
        return 0

    def dismiss(self) -> None:
        for seat in self._seats:
            ray.kill(seat.actor)
        self._seats = []

    def execute(self, index: int, code: str, cell: dict[str, Any]) -> None:
        host = self.by_index[index]
        self._start_reader(self._read(host, host.actor.execute.remote(code, cell, _POLL_S)))

    def tell(self, indices: Iterable[int], verb: str, *arguments: Any) -> None:
        for index in indices:
            self.by_index[index].actor.ask.remote(verb, *arguments)

    async def ask_all(
        self,
        verb: str,
        *arguments: Any,
        only: Iterable[int] | None = None,
        wait_s: float | None = None,
    ) -> list[Any]:
        """Each host's answer, or the TpunbError that it gave."""
        hosts = self.by_index if only is None else [self.by_index[index] for index in only]
        calls = [_answer(host.actor.ask.remote(verb, *arguments), wait_s) for host in hosts]
        return list(await asyncio.gather(*calls))

    async def ask_each(self, verb: str, arguments_for: Callable[[int], Sequence[Any]]) -> list[Any]:
        calls = [h.actor.ask.remote(verb, *arguments_for(h.info.index)) for h in self.by_index]
        return list(await asyncio.gather(*(_answer(call, None) for call in calls)))

    async def call_actors(self, method: str, *arguments: Any, most: int | None = None) -> list[Any]:
        """Works before there are kernels, and so before the hosts have their numbers."""
        actors = (
            [host.actor for host in self.by_index]
            if self._has_numbers
            else [s.actor for s in self._seats]
        )
        calls = [getattr(actor, method).remote(*arguments) for actor in actors[:most]]
        return list(await asyncio.gather(*(_answer(call, None) for call in calls)))

    @property
    def _has_numbers(self) -> bool:
        return {id(host.actor) for host in self.by_index} == {
            id(seat.actor) for seat in self._seats
        }

    async def stacks(self, indices: Iterable[int]) -> dict[int, str]:
        calls = {index: _answer(self.by_index[index].actor.stack.remote(), 5) for index in indices}
        return dict(zip(calls, map(str, await asyncio.gather(*calls.values())), strict=True))

    async def _start_actors(self, on_stage: OnStage) -> None:
        places = [
            (slice_index, taken, worker_id)
            for slice_index, taken in enumerate(self._reservation.slices)
            for worker_id in range(taken.hosts)
        ]
        self._seats = [_Seat(bundle, *place) for bundle, place in enumerate(places)]
        facts = await self._seat_actors([], "Starting the hosts' workers", on_stage)
        if packages := packages_to_install(facts):
            stage = f"Installing {', '.join(packages)}"
            try:
                await self._seat_actors([*packages, "tpu-info"], stage, on_stage)
            except ReservationError:  # tpu-info only adds metrics, so try without it
                await self._seat_actors(packages, stage, on_stage)

    async def _seat_actors(
        self, packages: list[str], stage: str, on_stage: OnStage
    ) -> list[HostFacts]:
        actor_class = ray.remote(HostActor)
        for seat in self._seats:
            if seat.actor:
                ray.kill(seat.actor)
            seat.actor = actor_class.options(
                num_cpus=0,
                enable_task_events=False,  # a record for each poll would flood Ray's dashboard
                resources={"TPU": seat.node.tpus},
                runtime_env={"env_vars": ACTOR_ENV, **({"pip": packages} if packages else {})},
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    self._reservation.hosts_group, seat.bundle
                ),
            ).remote()
        calls = [seat.actor.facts.remote() for seat in self._seats]
        hint = "an image with jax[tpu] and ipykernel skips this" if packages else "see Ray's logs"
        facts: list[HostFacts] = await self._all(calls, stage, hint, _ACTORS_S, on_stage)
        for seat, fact in zip(self._seats, facts, strict=True):
            seat.emulated = fact.emulated
        return facts

    def _plan(
        self, seat: _Seat, coordinator: tuple[str, int], env: Mapping[str, str]
    ) -> KernelPlan:
        return KernelPlan(
            rank=seat.bundle,
            process_count=len(self._seats),
            coordinator=coordinator,
            address=seat.node.address,
            worker_id=seat.worker_id,
            slice_addresses=tuple(node.address for node in seat.taken.nodes),
            slice_index=seat.slice_index,
            slice_count=len(self._reservation.slices),
            local_devices=seat.taken.chips_per_host * seat.taken.shape.chip.devices,
            devices_per_chip=seat.taken.shape.chip.devices,
            hash_seed=self._hash_seed,
            user_env=dict(env),
        )

    async def _all(
        self, calls: list[Any], stage: str, hint: str, timeout_s: float, on_stage: OnStage
    ) -> list[Any]:
        """One call's result for each seat. The first failure ends the wait."""
        on_stage(stage, "")
        tasks = {
            asyncio.ensure_future(self._on_seat(seat, call, stage)): seat
            for seat, call in zip(self._seats, calls, strict=True)
        }
        try:
            for wait_s in (_HINT_AFTER_S, timeout_s - _HINT_AFTER_S):
                done, pending = await asyncio.wait(
                    tasks, timeout=wait_s, return_when=asyncio.FIRST_EXCEPTION
                )
                for error in [task.exception() for task in tasks if task in done]:
                    if error:
                        raise error
                if not pending:
                    return [task.result() for task in tasks]
                slow = ", ".join([str(seat) for task, seat in tasks.items() if task in pending][:4])
                on_stage(stage, f"waiting for {slow}; {hint}")
            raise ReservationError(
                f"{stage} took over {format_duration(timeout_s)} on {slow}.", f"Hint: {hint}."
            )
        finally:
            for task in tasks:
                task.cancel()

    @staticmethod
    async def _on_seat(seat: _Seat, call: Awaitable[Any], stage: str = "Starting") -> Any:
        try:
            result = await call
        except RayError as error:
            result = TpunbError("\n".join(str(error).splitlines()[-12:]))
        if isinstance(result, TpunbError):
            raise ReservationError(f"{stage} failed on {seat}.", str(result))
        return result

    def _start_reader(self, reading: Coroutine[Any, Any, object]) -> None:
        reader = asyncio.create_task(reading)
        self._readers.add(reader)
        reader.add_done_callback(self._readers.discard)

    async def _read(self, host: Host, call: Awaitable[Batch]) -> list[HostEvent] | None:
        """Passes on a call's events in their turn. None if the actor is gone."""
        try:
            number, events = await call
        except RayError:
            return None
        host.last_heard = time.monotonic()
        host.early_batches[number] = events
        while host.next_batch in host.early_batches:
            self._on_events(host.info.index, host.early_batches.pop(host.next_batch))
            host.next_batch += 1
        return events

    async def _pump(self, host: Host) -> None:
        while (events := await self._read(host, host.actor.events.remote(_POLL_S))) is not None:
            if sum(len(event[2]) for event in events if event[0] == "text") > _FLOOD_CHARS:
                await asyncio.sleep(0.01)  # leave the loop time for Stop and the other hosts
        cause = "went down with its Ray worker or node (preempted, evicted or out of memory)"
        self._on_events(host.info.index, [["died", cause, ""]])


async def _answer(call: Awaitable[Any], wait_s: float | None) -> Any:
    try:
        return await asyncio.wait_for(call, wait_s)
    except RayError:
        return HostLostError("Its Ray actor is gone.")
    except asyncio.TimeoutError:
        return TpunbError(f"It did not answer in {wait_s:g} s.")


def raise_failures(answers: list[Any], hosts: Sequence[int] | None = None) -> list[Any]:
    numbered = zip(hosts or range(len(answers)), answers, strict=True)
    failures = {host: str(answer) for host, answer in numbered if isinstance(answer, TpunbError)}
    for message, failed in group_hosts(failures).items():
        raise TpunbError(f"On {name_hosts(failed)}: {message}")
    return answers


def packages_to_install(facts: Iterable[HostFacts]) -> list[str]:
    packages = set()
    for fact in facts:
        if fact.emulated and fact.missing_modules:
            raise ReservationError(
                f"The emulated hosts lack {' and '.join(fact.missing_modules)}.",
                "Install it in the Python environment that runs their Ray nodes.",
            )
        packages |= {_PACKAGES[module] for module in fact.missing_modules}
    return sorted(packages)


def _order_by_process_index(seats: list[_Seat], reports: list[DeviceReport]) -> list[Host]:
    indices = [report.process_index for report in reports]
    if sorted(indices) != list(range(len(seats))):
        raise ReservationError(
            f"The hosts' JAX process indices are {indices}, so they did not form one job.",
            "Check TPU_WORKER_HOSTNAMES on the hosts, which KubeRay's TPU webhook sets.",
        )
    hosts = [
        Host(_describe(seat, report), seat.actor, report.sees_launches)
        for seat, report in zip(seats, reports, strict=True)
    ]
    return sorted(hosts, key=lambda host: host.info.index)


def _describe(seat: _Seat, report: DeviceReport) -> HostInfo:
    coords = list(dict.fromkeys((x, y, z) for x, y, z in report.local_coords))
    if not coords:  # CPU devices have none, so take those that libtpu would give this process
        layout = chip_layout(seat.taken.shape, seat.taken.chips_per_host)
        position = report.process_index % seat.taken.hosts
        coords = [place.coords for place in layout if place.host == position]
    return HostInfo(
        index=report.process_index,
        slice_index=seat.slice_index,
        slice_name=seat.taken.name,
        worker_id=seat.worker_id,
        address=seat.node.address,
        emulated=seat.emulated,
        jax_version=report.jax_version,
        python_version=report.python_version,
        device_ids=report.local_device_ids,
        chip_coords=coords,
    )


def _chips_by_device(seat: _Seat, hosts: list[Host]) -> dict[int, int]:
    shape = seat.taken.shape
    return {
        device: chip_number(shape, info.slice_index, info.chip_coords[n // shape.chip.devices])
        for info in (host.info for host in hosts)
        for n, device in enumerate(info.device_ids)
    }
