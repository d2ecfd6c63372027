"""What the driver knows of each host's ledger, and the verdict on them."""

from __future__ import annotations

from collections.abc import Collection

from tpunb.driver.hosts import Hosts
from tpunb.driver.step import Divergence, Launch, Summary, find_mismatches, locate
from tpunb.errors import TpunbError
from tpunb.hostsets import parse_hosts

_ANSWER_S = 2


class Ledgers:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._summaries: list[Summary] = [{} for _ in hosts.by_index]
        self._agreed: dict[str, int] = {}
        self.divergences: dict[str, Divergence] = {}

    def note(self, host: int, summary: Summary) -> None:
        # A report from the host's timer can arrive after a newer one from the cell's end.
        if _total(summary) >= _total(self._summaries[host]):
            self._summaries[host] = summary

    def mismatches(self, running: Collection[int]) -> list[str]:
        finished = set(range(len(self._summaries))).difference(running)
        return find_mismatches(self._summaries, finished)

    def settle(self) -> None:
        """A cell has ended in step."""
        self._agreed = {key: book[0] for own in self._summaries for key, book in own.items()}

    async def refresh(self) -> None:
        for host, answer in enumerate(
            await self._hosts.ask_all("ledger_summary", wait_s=_ANSWER_S)
        ):
            if not isinstance(answer, TpunbError):
                self.note(host, answer)

    async def investigate(self, mismatched: list[str]) -> dict[str, Divergence]:
        found = {}
        for members in mismatched:
            agreed, hosts = self._agreed.get(members, 0), parse_hosts(members, len(self._summaries))
            answers = await self._hosts.ask_all("launches_after", members, agreed, wait_s=_ANSWER_S)
            launches: dict[int, list[Launch]] = {
                h: [] if isinstance(answers[h], TpunbError) else answers[h] for h in hosts
            }
            found[members] = locate(launches, agreed)
        return found


def _total(summary: Summary) -> int:
    return sum(count for count, _ in summary.values())
