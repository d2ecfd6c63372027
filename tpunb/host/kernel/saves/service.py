"""Answers the driver's calls about variables. Its imports wait, so a kernel starts no slower."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tpunb._util.credentials import Secret
from tpunb.errors import SaveError
from tpunb.host.kernel.reload.reloader import Reloader
from tpunb.host.kernel.saves.stopped_function import StoppedFunction
from tpunb.host.kernel.shell import HostShell
from tpunb.host.kernel.snapshot.variables import VariableSnapshot
from tpunb.host.saves.file_secrets import env_file_secrets
from tpunb.host.workspace import Workspace
from tpunb.protocol import save_calls as calls
from tpunb.protocol.host_calls import SurveyVariables

if TYPE_CHECKING:
    from tpunb.host.kernel.saves.capture import Capture
    from tpunb.host.kernel.saves.loading import Loading
    from tpunb.host.kernel.saves.peer_files import OfferedFiles
    from tpunb.store.files import Files
    from tpunb.store.head_disk import HeadFiles


class Saves:
    def __init__(
        self,
        shell: HostShell,
        snapshot: VariableSnapshot,
        reloader: Reloader,
        stopped: StoppedFunction,
    ) -> None:
        self._shell = shell
        self._snapshot = snapshot
        self._reloader = reloader
        self._stopped = stopped
        self._offers: dict[str, OfferedFiles] = {}
        # Each is a list of its own, so that work which was given up cannot fill a later one's.
        self._captured: list[Capture] = []  # the variables, and perhaps a running function's
        self._loading: list[Loading] = []

    def measure(self, call: calls.MeasureArrays) -> int:
        """Of an array that several hosts have, each writes its share."""
        size = 0.0
        for array in jax.live_arrays():
            with contextlib.suppress(Exception):  # one that was donated just now
                hosts = {device.process_index for device in array.sharding.device_set}
                size += array.nbytes / len(hosts)
        with contextlib.suppress(Exception):  # a user's own flattening
            leaves = jax.tree.leaves(list(self._shell.variables().values()))
            own = {id(leaf): leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray)}
            size += sum(own.values()) / jax.process_count()
        return int(size)

    def capture(self, call: calls.CaptureVariables) -> None:
        self._captured = captured = []
        variables = self._shell.variables()
        if call.only is not None:
            variables = {name: variables[name] for name in call.only if name in variables}
        secrets = _with_env_files(call.secrets)
        captured.append(self._copy(variables, call.survey, secrets, call.given_env))
        if call.with_function:
            captured.append(self._copy(self._stopped.variables(), call.survey, secrets))

    def set_aside(self, call: calls.SetAside) -> calls.Captured:
        capture = self._copy(self._stopped.take_over(), call.survey, _with_env_files(call.secrets))
        self._stopped.waiting = capture
        return capture.describe()

    def describe(self, call: calls.DescribeCapture) -> calls.Captured:
        return self._chosen(call.of_function).describe()

    def write(self, call: calls.WriteCapture) -> calls.Written:
        captured = self._captured
        return self._chosen(call.of_function).write(
            _data(call.folder, call.id), set(call.common), lambda: captured is not self._captured
        )

    def offer(self, call: calls.OfferCapture) -> tuple[calls.Written, int]:
        from tpunb.host.kernel.saves.peer_files import OfferedFiles

        files = OfferedFiles()
        capture = self._stopped.need_waiting() if call.of_function else self._captured[0]
        written = capture.write(files, set(call.common), lambda: False)
        port = files.serve(call.address, call.key.encode())
        self._offers[call.key] = files
        return written, port

    def end_offer(self, call: calls.EndOffer) -> None:
        if files := self._offers.pop(call.key, None):
            threading.Thread(target=files.close, name="tpunb-copy", daemon=True).start()

    def drop_running_function(self, call: calls.DropRunningFunction) -> None:
        del self._captured[1:]

    def drop_capture(self, call: calls.DropCapture) -> None:
        self._captured = []

    def read(self, call: calls.ReadSave) -> None:
        from tpunb.host.kernel.saves.loading import Loading
        from tpunb.host.kernel.saves.peer_files import PeerFiles

        self._loading = loading = []
        call.secrets = _with_env_files(call.secrets)
        try:
            if call.sources is None:
                loading.append(Loading(_data(call.folder, call.save.id), self._snapshot, call))
                return
            with contextlib.closing(PeerFiles(call.sources, call.folder.encode())) as files:
                loading.append(Loading(files, self._snapshot, call))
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

    def _copy(
        self,
        variables: dict[str, Any],
        survey: SurveyVariables,
        secrets: Sequence[Secret],
        given_env: Sequence[str] = (),
    ) -> Capture:
        from tpunb.host.kernel.saves.capture import Capture

        imported = set(self._reloader.imported)
        return Capture(variables, self._snapshot, imported, survey, secrets, given_env)

    def _chosen(self, of_function: bool) -> Capture:
        if not of_function:
            return self._captured[0]
        return self._captured[1] if self._captured[1:] else self._stopped.need_waiting()


def _with_env_files(secrets: Sequence[Secret]) -> list[Secret]:
    return [*secrets, *env_file_secrets(Workspace.of_this_kernel())]


def _data(folder: str, save_id: str) -> Files | HeadFiles:
    from tpunb.store.catalog import data_folder
    from tpunb.store.opening import open_arrays

    return open_arrays(data_folder(folder, save_id))
