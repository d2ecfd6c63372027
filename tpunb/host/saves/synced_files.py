"""The synced folders in a save: one zip, with the workspace's list of them as an entry."""

from __future__ import annotations

import io
import json
import zipfile

from tpunb.host.workspace import Workspace

FILE = "synced.zip"
_LIST = ".tpunb-synced.json"


def pack(workspace: Workspace, withheld: set[str]) -> bytes | None:
    if not (synced := {s: state for s, state in workspace.synced().items() if "digests" in state}):
        return None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        archive.writestr(_LIST, json.dumps(synced))
        for name in {name for state in synced.values() for name in state["digests"]} - withheld:
            if (workspace.work / name).is_file():
                archive.write(workspace.work / name, name)
    return buffer.getvalue()


def unpack(workspace: Workspace, data: bytes) -> None:
    """A folder that is synced already stays as it is, since that is the newer code."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        packed, present = set(archive.namelist()), workspace.synced()
        for source, state in json.loads(archive.read(_LIST)).items():
            if source in present:
                continue
            for name in packed.intersection(state["digests"]):
                if not (path := workspace.work / name).exists():
                    archive.extract(name, workspace.work)
                    path.chmod(0o755 if state["digests"][name].endswith("x") else 0o644)
            workspace.note_synced(source, state)
    workspace.extend_path()
