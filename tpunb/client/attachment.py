"""The connections to one job's driver, and what this process knows of it."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from tpunb.client.cells import RunningCell
from tpunb.client.connection import Connection
from tpunb.client.reserving import job, registry
from tpunb.client.reserving.registry import SliceRecord
from tpunb.client.reserving.scaling import undo_growth
from tpunb.client.transfer.stream import OnProgress
from tpunb.clusters.target import Target
from tpunb.errors import ClusterError, TpunbError
from tpunb.protocol import messages as m
from tpunb.protocol import wire
from tpunb.protocol.objects import Side

ANSWER_S = 10


class Attachment:
    size: str
    flag = ""  # what a magic needs on its line to mean this one

    def __init__(self, target: Target, record: SliceRecord, driver_url: str) -> None:
        self.name = record.name
        self.cluster_name = target.name
        self.job_id = record.job_id
        self._hosts: list[m.HostInfo] = []
        self._target, self._record, self._driver_url = target, record, driver_url
        self._control = Connection(driver_url, wire.CONTROL, record, self._diagnose)
        self._bulk = Connection(driver_url, wire.BULK, record, self._diagnose)
        self._control.on_ended = self._on_ended
        self._control.find_successor = self._bulk.find_successor = self._find_successor
        self.follows_resizes = True  # that another client makes
        self._is_releasing = False
        self.caveat: str | None = None  # what its holder should be warned of
        self._overflow_path: str | None = None
        self._background: RunningCell | None = None
        self._synced = record.synced_folders()
        self._starts = 0
        # Where this process's functions have their globals. The magics set the notebook's.
        self.side = Side(vars(sys.modules["__main__"]), "cloudpickle")
        self.on_progress: OnProgress | None = None  # of each transfer

    @property
    def hosts(self) -> list[m.HostInfo]:
        """Each host's `index`, `address`, `device_ids` and more, by `jax.process_index()`."""
        return self._hosts or self.status().hosts

    @property
    def has_ended(self) -> bool:
        """Whether it is known to be gone. Unlike `is_held`, this asks nobody."""
        return self._control.ended is not None

    @property
    def ending(self) -> m.Ended | None:
        """Once it is known to be gone: the driver's account of that, if it gave one."""
        return getattr(self._control.ended, "ending", None)

    def is_held(self) -> bool:
        """Asks the cluster whether it is still held.

        Returns:
            False once it has ended. True for one that cannot be reached, which may still be held.

        Example:
            if not tpu_slice.is_held():
                tpu_slice = cluster.reserve("4x4 v6e")
        """
        if self._control.ended:
            return False
        gone = self._diagnose(self._record)
        ending = getattr(gone, "ending", None)
        return not gone or bool(ending and ending.moved_to and self._find_successor())

    def ask(self, request: m.RequestBody, timeout_s: float = float("inf")) -> Any:
        """For the magics: the value that the driver or a kernel answers with."""
        return getattr(self._control.ask(request, timeout_s), "value", None)

    def status(self) -> m.Status:
        """Asks how it is doing. This does not count as activity.

        Returns:
            Its `state`, such as `ready`, `running` or `out of step`, and its `held_s`,
            `idle_limit_s`, `idle_left_s` and `hosts`.

        Example:
            minutes_left = tpu_slice.status().idle_left_s / 60
        """
        status = self._control.ask(m.GetStatus(), ANSWER_S)
        assert isinstance(status, m.Status)
        self._note(status)
        return status

    def detach(self) -> None:
        """Disconnects, and leaves it held until it is released or its idle limit runs out.

        Example:
            tpu_slice.detach()
        """
        self._control.close()
        self._bulk.close()

    def _note(self, status: m.Status) -> None:
        if status.starts != self._starts:
            for folder in self._synced.values():
                folder.forget()
        self._hosts = status.hosts
        self._starts = status.starts

    def _on_ended(self) -> None:
        def tidy() -> None:
            with contextlib.suppress(TpunbError):
                if (api := self._target.api()) and job.wait_for_end(api, self.job_id):
                    undo_growth(self._target)

        if not self._is_releasing and self._target.name != "local":
            threading.Thread(target=tidy, name="tpunb-shrink", daemon=True).start()

    def _ask_in_bulk(self, request: m.RequestBody) -> m.Reply:
        if self._control.ended:
            raise self._control.ended.with_traceback(None)
        return self._bulk.ask(request)

    def _diagnose(self, record: SliceRecord) -> TpunbError | None:
        try:
            return job.why_gone(self._target, record)
        except ClusterError:
            return None

    def _find_successor(self) -> tuple[str, SliceRecord] | None:
        record = registry.find(self.cluster_name, self.name)
        if not (record and self.follows_resizes):
            return None
        try:
            url = job.find_driver(self._target, record, lambda: None)
        except TpunbError:
            return None
        if record.job_id != self.job_id:
            self._take_up(record, url)
        return url, record

    def _take_up(self, record: SliceRecord, driver_url: str) -> None:
        """From now on this stands for that slice."""
        self._record = record
        self._driver_url = driver_url
        self.job_id = record.job_id
        self._hosts = []
        self._starts = 0
