"""`--keep`: each host writes its files straight to the store, even if its kernel has crashed."""

from __future__ import annotations

from tpunb.driver.saves.session_store import SessionStore
from tpunb.errors import TpunbError
from tpunb.protocol.fetching import choose_files
from tpunb.protocol.save_calls import KeepFiles, ListMatches


class NothingToKeep(TpunbError):
    """No host has such a file."""


async def keep_files(
    store: SessionStore, pattern: str, place: str, wait_s: float
) -> tuple[int, set[int]]:
    """Returns how many there were, and the hosts that are gone."""
    folder, hosts = f"{store.need('--keep')}/{place}", store.hosts
    if not (living := await store.living_hosts()):
        raise NothingToKeep("Every host is gone.")
    await store.check(living)
    listings = await hosts.ask(ListMatches(pattern, len(living) > 1), living, wait_s)
    wanted = choose_files(pattern, dict(zip(living, listings, strict=True)), NothingToKeep)
    await hosts.ask(
        lambda n: KeepFiles(folder, {f.name: f.piece for f in wanted if f.host == n}),
        living,
        wait_s,
    )
    await store.check(living)
    return len(wanted), set(range(len(hosts.by_index))) - set(living)
