"""Answers the driver's calls about saves. Its imports wait, so that a kernel starts no slower."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from tpunb.errors import SaveError
from tpunb.host.kernel.reload.reloader import Reloader
from tpunb.host.kernel.saves import synced_files
from tpunb.host.kernel.shell import HostShell
from tpunb.host.kernel.snapshot.variables import VariableSnapshot
from tpunb.host.workspace import Workspace
from tpunb.protocol import save_calls as calls
from tpunb.store.files import Files, checksum

if TYPE_CHECKING:
    from tpunb.host.kernel.saves.capture import Capture
    from tpunb.host.kernel.saves.loading import Loading
    from tpunb.protocol.saves import Save
    from tpunb.store.catalog import Catalog


class Saves:
    def __init__(self, shell: HostShell, snapshot: VariableSnapshot, reloader: Reloader) -> None:
        self._shell, self._snapshot, self._reloader = shell, snapshot, reloader
        self._workspace = Workspace.of_this_kernel()
        # Each is a list of its own, so that work which was given up cannot fill a later one's.
        self._captured: list[Capture] = []
        self._loading: list[Loading] = []

    def can_store(self, call: calls.CanStore) -> bool:
        return importlib.util.find_spec("tensorstore") is not None

    def probe(self, call: calls.Probe) -> bool:
        files, key = Files(call.store), f"probe-{call.token}"
        if call.action != "read":
            files.write(key, b"" if call.action == "write" else None)
        return files.read(key) is not None

    def list_saves(self, call: calls.ListSaves) -> list[Save]:
        return _catalog(call.folder).saves()

    def begin(self, call: calls.BeginSave) -> str:
        return _catalog(call.folder).begin(call.name, call.at)

    def commit(self, call: calls.CommitSave) -> None:
        _catalog(call.folder).commit(call.save)

    def delete(self, call: calls.DeleteSaves) -> None:
        _catalog(call.folder).delete(call.ids)

    def capture(self, call: calls.CaptureVariables) -> None:
        from tpunb.host.kernel.saves.capture import Capture

        self._captured = captured = []
        imported = set(self._reloader.imported)
        captured.append(Capture(self._shell.variables(), self._snapshot, imported, call))

    def describe(self, call: calls.DescribeCapture) -> calls.Captured:
        return self._captured[0].describe()

    def write(self, call: calls.WriteCapture) -> calls.Written:
        files = _data(call.folder, call.id)
        written = self._captured[0].write(files, set(call.common))
        if call.has_files and (packed := synced_files.pack(self._workspace)):
            files.write(synced_files.FILE, packed)
            written.checksums[synced_files.FILE] = checksum(packed)
            written.size += len(packed)
        return written

    def drop_capture(self, call: calls.DropCapture) -> None:
        captured, self._captured = self._captured, []
        for capture in captured:
            capture.is_dropped.set()

    def restore_files(self, call: calls.RestoreFiles) -> None:
        from tpunb.host.kernel.saves.loading import read_checked

        if synced_files.FILE in call.save.checksums:
            data = read_checked(_data(call.folder, call.save.id), call.save, synced_files.FILE)
            synced_files.unpack(self._workspace, data)

    def read(self, call: calls.ReadSave) -> None:
        from tpunb.host.kernel.saves.loading import Loading

        self._loading = loading = []
        try:
            loading.append(Loading(_data(call.folder, call.save.id), self._snapshot, call))
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise SaveError(
                "Its arrays do not fit on the chips, beside what is there.",
                "Run %tpu_restart --clear first, or load it on a larger slice.",
            ) from None

    def rebuild(self, call: calls.RebuildVariables) -> dict[str, str]:
        return self._loading[0].rebuild()

    def adopt(self, call: calls.AdoptVariables) -> None:
        self._loading[0].adopt(call.names)
        self._reloader.imported |= self._loading[0].imported

    def drop_load(self, call: calls.DropLoad) -> None:
        self._loading = []


def _catalog(folder: str) -> Catalog:
    from tpunb.store.catalog import Catalog

    return Catalog(folder)


def _data(folder: str, save_id: str) -> Files:
    from tpunb.store.catalog import data_folder

    return Files(data_folder(folder, save_id))
