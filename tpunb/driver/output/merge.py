"""Merges the hosts' sequences of output into one, saying each common item once. Pure.

Items merge only when their keys are equal. Each host's items keep their order.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Under the promised second, which also has to cover the trip from host to notebook.
PATIENCE_S = 0.8
_REMEMBERED_ITEMS = 100_000


class Merged(NamedTuple):
    key: Any
    payloads: dict[int, Any]  # by host
    late: bool  # a slow host's copy of an item that went out without it


class _Item(NamedTuple):
    key: Hashable
    payload: Any
    arrived: float


@dataclass(slots=True)
class _Owed:
    """The showings of one item that went out without some hosts, which may yet send a copy."""

    showings: int = 0
    copies: dict[int, int] = field(default_factory=dict)  # by host


class Merger:
    def __init__(self, hosts: Iterable[int]) -> None:
        self._queues: dict[int, deque[_Item]] = {host: deque() for host in sorted(hosts)}
        self._running = set(self._queues)
        self._queued: dict[int, Counter[Hashable]] = {host: Counter() for host in self._queues}
        self._holders: Counter[Hashable] = Counter()  # how many queues hold each key
        self._common_keys = 0  # how many keys every queue holds
        # By the key's hash, since a line or a plot can be large. Oldest first.
        self._owed: OrderedDict[int, _Owed] = OrderedDict()

    def add(self, host: int, key: Hashable, payload: Any, now: float) -> None:
        self._queues[host].append(_Item(key, payload, now))
        queued = self._queued[host]
        queued[key] = count = queued.get(key, 0) + 1
        if count == 1:
            self._holders[key] = holders = self._holders.get(key, 0) + 1
            self._common_keys += holders == len(self._queues)

    def finish(self, host: int) -> None:
        self._running.discard(host)

    def is_level(self) -> bool:
        """Whether every host is past all that has gone out, and none is ahead."""
        return not self._owed and not self._holders

    def is_waiting(self, host: int) -> bool:
        return bool(self._queues[host])

    def drain(self, now: float) -> list[Merged]:
        merged: list[Merged] = []
        while True:
            if self._owed:
                self._match_late_copies(merged)
            heads: dict[Hashable, list[int]] = {}
            for host, queue in self._queues.items():
                if queue:
                    heads.setdefault(queue[0].key, []).append(host)
            if not heads or (key := self._choose(heads, now)) is None:
                return merged
            payloads = {host: self._pop(host) for host in heads[key]}
            if len(payloads) == len(self._queues):
                self._owed.clear()  # every host is past those now
            else:
                self._remember(key, heads[key])
            merged.append(Merged(key, payloads, False))

    def _choose(self, heads: dict[Hashable, list[int]], now: float) -> Hashable | None:
        """The key to send next, or None to wait for more."""
        ripe = [
            key
            for key, hosts in heads.items()
            if self._common_keys
            or self._running.issubset(hosts)
            or any(now - self._queues[host][0].arrived >= PATIENCE_S for host in hosts)
        ]
        if not ripe:
            return None

        def nobody_else_has(key: Hashable) -> bool:
            return self._holders[key] == len(heads[key])

        if key := next(filter(nobody_else_has, ripe), None):
            return key
        # Another host has a copy further back in its queue, so send what stands before it.
        in_the_way = [
            key
            for key, hosts in heads.items()
            if any(wanted in self._queued[host] for host in hosts for wanted in ripe)
        ]
        return min(in_the_way, key=lambda key: (not nobody_else_has(key), len(heads[key])))

    def _pop(self, host: int) -> Any:
        key, payload, _ = self._queues[host].popleft()
        queued = self._queued[host]
        if (count := queued.pop(key)) > 1:
            queued[key] = count - 1
        else:
            holders = self._holders.pop(key)
            self._common_keys -= holders == len(self._queues)
            if holders > 1:
                self._holders[key] = holders - 1
        return payload

    def _match_late_copies(self, merged: list[Merged]) -> None:
        for host, queue in self._queues.items():
            while queue:
                key = queue[0].key
                owed = self._owed.get(hash(key))
                if owed is None or owed.copies.get(host, 0) == owed.showings:
                    break
                owed.copies[host] = owed.copies.get(host, 0) + 1
                merged.append(Merged(key, {host: self._pop(host)}, True))

    def _remember(self, key: Hashable, hosts: list[int]) -> None:
        owed = self._owed.pop(hash(key), None) or _Owed()
        self._owed[hash(key)] = owed
        owed.showings += 1
        for host in hosts:
            owed.copies[host] = owed.copies.get(host, 0) + 1
        if len(self._owed) > _REMEMBERED_ITEMS:
            self._owed.popitem(last=False)
