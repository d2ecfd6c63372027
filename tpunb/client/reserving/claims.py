"""From a name to its job and its driver: finding, starting, taking over and ending one."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator

from filelock import Timeout

from tpunb import settings
from tpunb._util.units import format_duration, format_slices
from tpunb.client.driver import Driver
from tpunb.client.remote import Remote
from tpunb.client.reserving import job, registry
from tpunb.client.reserving.local_records import describe_notebook
from tpunb.client.reserving.names import slug
from tpunb.client.reserving.registry import SliceRecord
from tpunb.client.reserving.renames import this_notebook
from tpunb.client.reserving.scaling import undo_growth
from tpunb.client.saves import records
from tpunb.client.slice import Slice
from tpunb.clusters.slice_jobs import SliceJob
from tpunb.clusters.target import OnStage, Target
from tpunb.errors import ReservationError, TpunbError
from tpunb.hardware.shapes import Shape
from tpunb.protocol import AWAY_S
from tpunb.protocol import messages as m

_DRIVER_STAGE = "Starting the slice's driver"


class Claims:
    """What this user holds on one cluster, and this process's connections to it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.attached: dict[str, Remote] = {}  # by name

    def jobs_named(self, name: str) -> list[SliceJob]:
        """This user's if there are any. A name has two while it is being resized."""
        named = [found for found in job.live_on(self._target) if found.name == name]
        return [found for found in named if found.owner == settings.owner()] or named[:1]

    def job_named(self, name: str) -> SliceJob | None:
        return min(self.jobs_named(name), key=lambda found: found.started_at, default=None)

    def take_over(self, found: SliceJob, on_stage: OnStage) -> SliceRecord:
        record = new_record(self._target.name, found.name, found.shape, found.slices)
        record.job_id = found.job_id
        if stale := self.attached.pop(found.name, None):
            stale.detach()
        if api := self._target.api():
            job.rekey(api, record, settings.owner(), lambda: on_stage("Taking the slice over", ""))
        registry.save(record)
        return record

    def attach_and_reserve(
        self, record: SliceRecord, request: m.Reserve, on_stage: OnStage
    ) -> Slice:
        held = self.attach(record, lambda: on_stage(_DRIVER_STAGE, ""))
        held._follow(request, on_stage)
        assert isinstance(held, Slice)
        registry.update(held._record)
        return held

    def status(self, found: SliceJob) -> m.Status | None:
        record = registry.find(self._target.name, found.name)
        if record and record.job_id == found.job_id:
            with contextlib.suppress(TpunbError):
                return self.attach(record, lambda: None).status()
        return None

    def submitted_record(self, name: str) -> SliceRecord | None:
        """A record is saved before its job exists, and until then looks like one that has ended."""
        if record := registry.find(self._target.name, name):
            with registry.name_lock(self._target.name, name):
                pass
        return record

    def live_record(self, name: str, on_stage: OnStage | None = None) -> SliceRecord | None:
        record = registry.find(self._target.name, name)
        if record and (gone := job.why_gone(self._target, record)):
            registry.forget(record)
            if on_stage:
                on_stage("Replacing an earlier slice", str(gone).splitlines()[0])
            return None
        return record

    def submit(
        self,
        record: SliceRecord,
        shape: Shape,
        on_stage: OnStage,
        remember: Callable[[SliceRecord], None],
    ) -> None:
        with self._target.offering(record.job_id, shape, record.slices, on_stage) as api:
            on_stage(_DRIVER_STAGE, "")
            remember(record)
            described = SliceJob(record.job_id, record.name, settings.owner(), shape, record.slices)
            job.submit(api, described, record.secret)

    def attach(self, record: SliceRecord, tick: job.Tick, url: str | None = None) -> Remote:
        held = self.attached.get(record.name)
        if held is None or held.job_id != record.job_id:
            url = url or job.find_driver(self._target, record, tick)
            if self._target.has_lasting_routes:
                record.driver_url = url  # the reservation writes it down
            kind = Slice if record.shape else Driver
            held = self.attached[record.name] = kind(self._target, record, url)
        return held

    def abandon(self, record: SliceRecord) -> str:
        try:
            self.end(record)
            return "Nothing is held."
        except KeyboardInterrupt:
            return f"It may still be held. Make sure with: %tpu_release {record.name}"
        except TpunbError:
            pass
        return f"The cluster cannot be reached, and drops the request in {format_duration(AWAY_S)}."

    def end(self, record: SliceRecord) -> None:
        held = self.attached.pop(record.name, None)
        if held and held.job_id == record.job_id:
            held.release()
        else:
            if api := self._target.api():
                job.stop(api, record.job_id)
            registry.forget(record)
            undo_growth(self._target)


def check_same_shape(name: str, held: str, held_count: int, wanted: Shape, count: int) -> None:
    if (held, held_count) != (str(wanted), count):
        holds, asks = format_slices(held, held_count), format_slices(wanted, count)
        raise ReservationError(
            f"The slice {name} is held already, as {holds}.",
            f"%tpu_resize moves its variables to {asks}.",
            f"To swap it without them, run %tpu_release {name} first.",
            "To hold both, give the new one a --name, and --add to use both in this notebook.",
        )


def new_record(target: str, name: str, shape: Shape | None, slices: int) -> SliceRecord:
    session = records.find(target, name)  # the sidebar wakes one on its notebook's behalf
    place = session.notebook_fields() if session else {}
    return SliceRecord(
        target=target,
        name=name,
        job_id=f"tpunb-{slug(name, 60)}-{secrets.token_hex(4)}",
        secret=secrets.token_urlsafe(32),
        shape=str(shape or ""),
        slices=slices,
        **(describe_notebook(notebook) if (notebook := this_notebook()) else place),
    )


@contextlib.contextmanager
def locked_name(target: str, name: str, on_stage: OnStage) -> Iterator[None]:
    lock = registry.name_lock(target, name)
    try:
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.25)
            except Timeout:
                on_stage("Waiting for another notebook", f"it is reserving {name} too")
        yield
    finally:
        lock.release()
