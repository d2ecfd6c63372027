"""Makes sure that the hosts can use a store, before anything depends on it."""

from __future__ import annotations

import secrets

from tpunb._util.hostsets import name_hosts
from tpunb.driver.hosts.kernels import Kernels
from tpunb.errors import SaveError
from tpunb.protocol import messages as m
from tpunb.protocol import save_calls as calls
from tpunb.protocol import versions

_ANSWER_S = 120


async def try_store(kernels: Kernels, store: str) -> None:
    hosts, token = kernels.hosts, secrets.token_hex(8)
    if not all(await hosts.ask(calls.CanStore(), wait_s=_ANSWER_S)):
        await kernels.install(m.Install(requirements=[versions.TENSORSTORE]))
    kernels.on_stage("Opening the store", store)
    await hosts.ask(calls.Probe(store, token, "write"), [0], _ANSWER_S)
    first = hosts.by_index[0].info.address
    others = [host.info.index for host in hosts.by_index if host.info.address != first]
    try:
        seen = await hosts.ask(calls.Probe(store, token, "read"), others, _ANSWER_S)
    finally:
        await hosts.try_ask(calls.Probe(store, token, "delete"), [0], _ANSWER_S)
    if blind := [host for host, sees in zip(others, seen, strict=True) if not sees]:
        raise SaveError(
            f"What host 0 writes there does not show on {name_hosts(blind)}.",
            "Use a bucket, or a folder that every host mounts.",
        )
