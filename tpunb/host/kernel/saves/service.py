"""Answers the driver's calls about saves. Its imports wait, so that a kernel starts no slower."""

from __future__ import annotations

import contextlib
import importlib.util
import shutil
import threading
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tpunb._util.memory import check_room
from tpunb.errors import SaveError
from tpunb.host.kernel.reload.reloader import Reloader
from tpunb.host.kernel.saves import synced_files
from tpunb.host.kernel.shell import HostShell
from tpunb.host.kernel.snapshot.variables import VariableSnapshot
from tpunb.host.kernel.transfer.streams import Streams
from tpunb.host.workspace import Workspace
from tpunb.protocol import save_calls as calls
from tpunb.store.files import Files, checksum

if TYPE_CHECKING:
    from tpunb.host.kernel.saves.capture import Capture
    from tpunb.host.kernel.saves.loading import Loading
    from tpunb.host.kernel.saves.peer_files import OfferedFiles
    from tpunb.protocol.saves import Save
    from tpunb.store.catalog import Catalog


class Saves:
    def __init__(
        self, shell: HostShell, snapshot: VariableSnapshot, reloader: Reloader, streams: Streams
    ) -> None:
        self._streams = streams
        self._offers: dict[str, OfferedFiles] = {}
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
        variables = self._shell.variables()
        if call.only is not None:
            variables = {name: variables[name] for name in call.only if name in variables}
        captured.append(Capture(variables, self._snapshot, imported, call))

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

    def offer(self, call: calls.OfferCapture) -> tuple[calls.Written, int]:
        from tpunb.host.kernel.saves.peer_files import OfferedFiles

        written = self._captured[0].write(cast(Files, files := OfferedFiles()), set(call.common))
        port = files.serve(call.address, call.key.encode())
        self._offers[call.key] = files
        return written, port

    def end_offer(self, call: calls.EndOffer) -> None:
        if files := self._offers.pop(call.key, None):
            threading.Thread(target=files.close, name="tpunb-copy", daemon=True).start()

    def write_run(self, call: calls.WriteRun) -> None:
        from tpunb.store.runs import RunArchive

        RunArchive(call.folder).write(call.files)

    def keep_files(self, call: calls.KeepFiles) -> None:
        for name, piece in call.pieces.items():
            path, size = self._streams.held[call.key][piece]
            if "://" in call.folder:
                check_room(2 * size, "the host")  # TensorStore takes a file whole
                Files(call.folder).write(name, Path(path).read_bytes())
            else:
                Path(call.folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, Path(call.folder, name))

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
        from tpunb.host.kernel.saves.peer_files import PeerFiles

        self._loading = loading = []
        try:
            if call.sources is None:
                loading.append(Loading(_data(call.folder, call.save.id), self._snapshot, call))
                return
            with contextlib.closing(PeerFiles(call.sources, call.folder.encode())) as files:
                loading.append(Loading(cast(Files, files), self._snapshot, call))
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
