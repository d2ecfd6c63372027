"""The slices and jobs whose runs this machine has yet to collect from their cluster."""

from __future__ import annotations

from tpunb import settings
from tpunb.client.reserving.local_records import LocalRecord, RecordFolder
from tpunb.clusters.target import Target
from tpunb.store import head_disk
from tpunb.store.addresses import session_folder


class Pending(LocalRecord):
    """It is filed under its job's id."""

    owner: str
    store: str | None = None  # its owner's folder there


records = RecordFolder("uncollected", Pending)


def expect(target: Target, job_id: str, owner: str | None = None, store: str | None = None) -> None:
    if not target.is_this_machine:  # there, the driver writes them to this machine itself
        owner = owner or settings.owner()
        known = {"target": target.name, "name": job_id, "job_id": job_id, "shape": "", "slices": 0}
        folder = session_folder(store, owner, "") if store and store != head_disk.STORE else None
        records.write(Pending.model_validate({**known, "owner": owner, "store": folder}))
