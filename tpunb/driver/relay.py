"""Passes arrays and files between a client and the hosts, holding only a few MiB at a time."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tpunb.driver.hosts import Hosts, raise_failures
from tpunb.errors import ClusterError, TpunbError
from tpunb.protocol import messages as m

_BLOCK_BYTES = 1 << 20
_FORGOTTEN_S = 900  # a client that died leaves its parcel open

Read = Callable[[int], Awaitable[bytes]]


@dataclass
class _Parcel:
    # Unlike the id, which is in a URL, this opens the hosts' sockets.
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    push: m.BeginPush | None = None
    ports: dict[int, int] = field(default_factory=dict)
    expiry: asyncio.TimerHandle | None = None


class Relay:
    def __init__(self, hosts: Hosts, on_activity: Callable[[], None]) -> None:
        self._hosts, self._on_activity = hosts, on_activity
        self._parcels: dict[str, _Parcel] = {}

    async def plan_shards(self, request: m.PlanShards) -> m.ShardPlan:
        key = self._open(request.parcel).key
        plans = await self._hosts.ask_all("plan_shards", key, request.header, request.sharding)
        return m.ShardPlan(by_host=raise_failures(plans))

    async def begin_push(self, request: m.BeginPush) -> None:
        parcel = self._open(request.parcel)
        parcel.push, infos = request, [host.info for host in self._hosts.by_index]

        def sizes(host: int) -> list[int]:
            return [segment.size for segment in _segments_for(request, host)]

        def sharers(host: int) -> int:
            return sum(info.address == infos[host].address for info in infos)

        ports = await self._hosts.ask_each("expect", lambda h: (parcel.key, sizes(h), sharers(h)))
        parcel.ports = dict(enumerate(raise_failures(ports)))

    async def upload(self, parcel_id: str, read: Read) -> None:
        """Nothing changes on the hosts until `commit`."""
        parcel, loop = self._find(parcel_id), asyncio.get_running_loop()
        assert parcel.push is not None
        with contextlib.ExitStack() as stack:
            links = {
                host: stack.enter_context(await self._connect(host, port, parcel.key))
                for host, port in parcel.ports.items()
            }
            for segment in parcel.push.segments:
                left = segment.size
                while left:
                    if not (block := await read(min(left, _BLOCK_BYTES))):
                        raise ClusterError("The transfer was cut short.")
                    left -= len(block)
                    self._on_activity()
                    for host in links if segment.hosts is None else segment.hosts:
                        await loop.sock_sendall(links[host], block)

    async def commit(self, parcel_id: str) -> None:
        parcel = self._find(parcel_id)
        push = parcel.push
        assert push is not None

        def places(host: int) -> list[Any]:
            return [(segment.array, segment.bounds) for segment in _segments_for(push, host)[1:]]

        raise_failures(
            await self._hosts.ask_each(f"stage_{push.kind}", lambda h: (parcel.key, places(h)))
        )
        self._find(parcel_id)  # the user may have stopped it meanwhile
        raise_failures(await self._hosts.ask_all(f"commit_{push.kind}", parcel.key))

    async def begin_pull(self, request: m.BeginPull, in_step_until: dict[str, int]) -> m.Listings:
        key, hosts = self._open(request.parcel).key, request.hosts
        if request.kind == "files":
            answers = await self._hosts.ask_all(
                "open_files", key, request.name, len(hosts) > 1, only=hosts
            )
        else:
            arguments = (key, request.name, request.python, request.compare, in_step_until)
            answers = await self._hosts.ask_all("open_variable", *arguments, only=hosts)
        return m.Listings(by_host=dict(zip(hosts, raise_failures(answers, hosts), strict=True)))

    async def download(self, parcel_id: str, order: m.Order) -> AsyncGenerator[memoryview, None]:
        key, loop = self._find(parcel_id).key, asyncio.get_running_loop()
        for host, numbers in order.pieces.items():
            [port] = raise_failures(
                await self._hosts.ask_all("send_pieces", key, numbers, only=[host]), [host]
            )
            with await self._connect(host, port, key) as link:
                while block := await loop.sock_recv(link, _BLOCK_BYTES):
                    self._on_activity()
                    yield memoryview(block)

    def drop(self, parcel_id: str) -> None:
        if parcel := self._parcels.pop(parcel_id, None):
            assert parcel.expiry is not None
            parcel.expiry.cancel()
            self._hosts.tell(range(len(self._hosts.by_index)), "drop_parcel", parcel.key)

    def _open(self, parcel_id: str) -> _Parcel:
        parcel = self._parcels.setdefault(parcel_id, _Parcel())
        self._postpone_expiry(parcel_id, _FORGOTTEN_S)
        return parcel

    def _find(self, parcel_id: str) -> _Parcel:
        if parcel_id not in self._parcels:
            raise TpunbError("The transfer was stopped, or has expired.")
        self._postpone_expiry(parcel_id, 86400)  # it may be moving for hours
        return self._parcels[parcel_id]

    def _postpone_expiry(self, parcel_id: str, seconds: float) -> None:
        parcel = self._parcels[parcel_id]
        if parcel.expiry:
            parcel.expiry.cancel()
        parcel.expiry = asyncio.get_running_loop().call_later(seconds, self.drop, parcel_id)

    async def _connect(self, host: int, port: int, key: str) -> socket.socket:
        address, loop = self._hosts.by_index[host].info.address, asyncio.get_running_loop()
        with contextlib.ExitStack() as on_failure:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            link = on_failure.enter_context(socket.socket(family))
            link.setblocking(False)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.sock_connect(link, (address, port))
            await loop.sock_sendall(link, key.encode())
            on_failure.pop_all()
        return link


def _segments_for(push: m.BeginPush, host: int) -> Sequence[m.Segment]:
    return [segment for segment in push.segments if segment.hosts is None or host in segment.hosts]
