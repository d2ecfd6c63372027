"""The part of a `Slice` that saves, loads and hibernates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tpunb.client.connection import Call
from tpunb.client.notebook.arguments import split_names
from tpunb.client.remote import Remote
from tpunb.client.reserving.local_records import LocalRecord
from tpunb.client.runs import pending
from tpunb.client.saves import records, stored
from tpunb.client.saves.records import SessionRecord
from tpunb.client.stages import print_long_waits
from tpunb.clusters.target import OnStage
from tpunb.errors import ReservationError, SaveError, TpunbError, UnconfirmedError
from tpunb.protocol import messages as m
from tpunb.protocol.reports import describe_restored
from tpunb.protocol.saves import Limits, Save, new_save_name, save_name
from tpunb.store.meshes import format_axes, parse_mesh

Meshes = str | Mapping[str, int] | Iterable[str | Mapping[str, int]] | None
Names = str | Iterable[str]


def load_request(name: str | None, mesh: Meshes, without: Names) -> m.Load:
    given = [mesh] if isinstance(mesh, str | Mapping) else mesh or ()
    return m.Load(
        name=None if name is None else save_name(name),
        meshes=[parse_mesh(one if isinstance(one, str) else format_axes(one)) for one in given],
        without=split_names([without] if isinstance(without, str) else without),
    )


class Saving(Remote):
    woken: m.Restored | None = None
    remark: str | None = None  # on its store or its waking, from the latest reservation

    def __exit__(self, *raised: object) -> None:
        """After an error the automatic saves stay, since they may be all that is left."""
        if raised[0]:
            self._release("release after an error")
        else:
            self._release_session("release when done")

    def save(self, name: str | None = None, *, on_stage: OnStage | None = None) -> Save:
        """Writes the variables, working folder, packages and settings to the slice's store.

        A running loop waits between two steps while they are copied, and then goes on.

        Args:
            name: What to call it. It replaces a save of that name, and stays until it is deleted.
                Without one it stays until you have made two newer ones without a name.
            on_stage: Follows progress, as for `Cluster.reserve`.

        Returns:
            The `Save`, whose `left_out` has what could not be saved.

        Raises:
            SaveError: There is no store, or it cannot be written. Earlier saves stay.

        Example:
            tpu_slice.save("before-lr-change")
        """
        request = (
            m.MakeSave(why="asked")
            if name is None
            else m.MakeSave(why="named", name=new_save_name(name))
        )
        if not (save := self._make_save(request, on_stage)):
            raise SaveError("The slice has no variables to save.")
        return save

    def load(
        self,
        name: str | None = None,
        *,
        mesh: Meshes = None,
        without: Names = (),
        on_stage: OnStage | None = None,
    ) -> m.Restored:
        """Sets the variables that a save holds, whatever shape it was made on. Others stay.

        This runs code from the save, so load only from a store whose writers you trust.

        Args:
            name: The save. By default the newest.
            mesh: The axes that a saved mesh gets, as `"data=8,model=4"` or a dict, or a list of
                those for several meshes. By default its data axis is scaled.
            without: Variables to leave out.
            on_stage: Follows progress, as for `Cluster.reserve`.

        Returns:
            The names that were `kept`, those that were `lost` with the reasons, and the `save`.

        Raises:
            SaveError: It is missing or damaged, or does not suit this shape. The variables stay.

        Example:
            tpu_slice.load("before-lr-change", mesh="data=8,model=2")
        """
        return self._load(load_request(name, mesh, without), on_stage)

    def copy_to(
        self, other: Saving, *names: str, mesh: Meshes = None, on_stage: OnStage | None = None
    ) -> m.Restored:
        """Copies variables to another slice on this cluster, host to host, resharded for its shape.

        A loop that runs here waits between two steps while they are read, and then goes on.

        Args:
            other: The slice that gets them.
            *names: The variables.
            mesh: The axes that their mesh gets there, as for `load`.
            on_stage: Follows progress, as for `Cluster.reserve`.

        Returns:
            The names that were `kept`, and those that were `lost`, with the reason for each.

        Raises:
            SaveError: One is missing, or does not suit the other shape. Nothing is then copied.

        Example:
            trainer.copy_to(evaluator, "params")
        """
        if other.job_id == self.job_id or other.cluster_name != self.cluster_name:
            raise TpunbError("A copy goes between two slices on one cluster.")
        request, meshes = m.OfferCopy(names=split_names(names)), load_request(None, mesh, ()).meshes
        for held in (self, other):
            held._ship_changes()
        offer = self._ask_in_stages(request, on_stage)
        try:
            return other._ask_in_stages(m.TakeCopy(offer=offer, meshes=meshes), on_stage).restored
        finally:
            self._control.send(Call(m.EndCopy(key=offer.key)))

    def saves(self) -> list[Save]:
        """Lists the session's saves.

        Returns:
            Each `Save`, oldest first.

        Example:
            newest = tpu_slice.saves()[-1].name
        """
        return self.delete_saves()

    def delete_saves(self, *names: str) -> list[Save]:
        """Deletes saves from the store.

        Args:
            *names: Their names. `auto` means all automatic ones.

        Returns:
            The saves that are left.

        Raises:
            SaveError: One of the names has no save. None is then deleted.

        Example:
            tpu_slice.delete_saves("before-lr-change")
        """
        reply = self._control.ask(m.ListSaves(delete=list(map(save_name, names))))
        assert isinstance(reply, m.Saves)
        return reply.saves

    def rescue(
        self, *names: str, mesh: Meshes = None, on_stage: OnStage | None = None
    ) -> m.Restored:
        """Makes top-level variables of those of a function whose loop was stopped, or failed.

        They replace variables of the same names. It also works after a restart or a wake.

        Args:
            *names: The variables. By default all.
            mesh: On another shape, the axes that their mesh gets, as for `load`.
            on_stage: Follows progress, as for `Cluster.reserve`.

        Returns:
            The names that were `kept`, and those that were `lost`, with the reason for each.

        Raises:
            SaveError: No function's variables are waiting, or it had none of that name.

        Example:
            tpu_slice.rescue("params", "step")
        """
        request = m.Rescue(names=split_names(names), meshes=load_request(None, mesh, ()).meshes)
        self._ship_changes()
        restored: m.Restored = self._ask_in_stages(request, on_stage).restored
        return restored

    def hibernate(self, *, strict: bool = False, on_stage: OnStage | None = None) -> Save | None:
        """Saves, and then gives the chips back. Reserving the same name wakes the session.

        A running loop is stopped at the step that is saved.

        Args:
            strict: Keep the slice, and raise, if something cannot be saved. Otherwise that is in
                the save's `left_out`.
            on_stage: Follows progress, as for `Cluster.reserve`.

        Returns:
            The `Save` that it wakes from, or None if there is none.

        Raises:
            SaveError: It could not be saved, and so is still held.

        Example:
            tpu_slice.hibernate()
        """
        limits = self.status().spending.given
        try:
            reply = self._ask_in_stages(m.End(cause="hibernate", is_confirmed=not strict), on_stage)
        except ReservationError as error:  # the driver answers by ending
            if not (ended := error.ending) or ended.is_released or not ended.at:
                raise
        else:
            raise UnconfirmedError(reply.unsaved)
        self._is_releasing = True
        if record := self._session():
            stored.note_ending(record, ended, limits)
        self._see_chips_free()
        save: Save | None = ended.save
        return save

    def release(self) -> None:
        """Gives the slice back, and waits until its chips are free. Twice is harmless.

        Its variables and working folders go with it. The saves that you asked for stay, and the
        newest automatic one can be loaded for 7 days. A session that has hibernated stays so.

        Example:
            tpu_slice.release()
        """
        self._release_session("release")

    def _release_session(self, cause: m.Release) -> None:
        had_ended = self.has_ended
        had_to_be_stopped = self._release(cause)
        if had_ended or not (record := self._session()):
            return
        ended = self.ending
        if ended and ended.is_released and ended.is_recorded:
            stored.note_ending(record, ended, Limits())
        elif had_to_be_stopped or (ended and ended.is_released):
            stored.release(self._target, record, [self.job_id])

    def _take_up_session(self, keep: m.Keep, wake: m.Load, on_stage: OnStage) -> None:
        """Chooses the store, and wakes what is hibernated there."""
        self.woken = self.remark = None
        earlier = records.find(self.cluster_name, self.name)
        if earlier and earlier.job_id == self.job_id:
            earlier = None
        if earlier and keep.store in (None, earlier.store) and not self.status().keeping.store:
            known_id = None if earlier.released_at else earlier.store_id
            keep = keep.model_copy(update={"store": earlier.store, "store_id": known_id})
        keeping = self._ask_in_stages(keep, on_stage).keeping
        remarks = [keeping.remark]
        if keeping.asleep and earlier:
            for root, folder in earlier.synced_folders().items():
                if root.exists():  # or the save's copy serves
                    self._synced.setdefault(root, folder)
            super()._remember_synced()
        self._remember_session(keeping)
        if keeping.asleep:
            self._wake(wake.model_copy(update={"name": keeping.asleep, "is_wake": True}), on_stage)
            remarks.append(self.woken and describe_restored(self.woken, f"Woke {self.name}."))
        elif wake.meshes or wake.without:
            remarks.append("There was nothing to wake, so --mesh and --without did nothing.")
        elif earlier and earlier.save and not (keep.is_fresh or keeping.remark):
            remarks.append(f"It starts empty: this store has no {earlier.save.name} to wake from.")
        self.remark = "\n".join(filter(None, remarks)) or None

    def _wake(self, request: m.Load, on_stage: OnStage) -> None:
        try:
            self.woken = self._load(request, on_stage)
        except SaveError as error:
            raise SaveError(
                str(error),
                f"{self.name} is held, and empty. Mend that and run this again, or add --fresh.",
                "%tpu_saves lists the saves, and %tpu_release leaves them.",
            ) from None

    def _load(self, request: m.Load, on_stage: OnStage | None) -> m.Restored:
        self._ship_changes()
        status = self._ask_in_stages(request, on_stage)
        self._note(status)
        self._remember_session(status.keeping)
        return status.restored

    def _make_save(self, request: m.MakeSave, on_stage: OnStage | None) -> Save | None:
        return next(iter(self._ask_in_stages(request, on_stage).saves), None)

    def _ask_in_stages(self, request: m.RequestBody, on_stage: OnStage | None) -> Any:
        if_stopped = "The slice is still held, and the earlier saves stay."
        return self._ask_until_stopped(request, on_stage or print_long_waits(), if_stopped)

    def _session(self) -> SessionRecord | None:
        record = records.find(self.cluster_name, self.name)
        return record if record and record.job_id == self.job_id else None

    def _remember_session(self, keeping: m.Keeping) -> None:
        pending.expect(self._target, self.job_id, keeping.owner, keeping.store)
        if keeping.store:
            own = self._record.model_dump(include=set(LocalRecord.model_fields))
            records.write(
                SessionRecord(
                    **own, owner=keeping.owner, store=keeping.store, store_id=keeping.store_id
                )
            )
        elif record := self._session():
            records.forget(record)

    def _remember_synced(self) -> None:
        super()._remember_synced()
        if record := self._session():
            record.note_synced(self._synced.values())
            records.update(record)
