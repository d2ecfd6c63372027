"""Brings files home with no slice held: those of a session's saves, and those that runs kept."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from tpunb.client.head_jobs import ask_head
from tpunb.client.transfer.fetch import put_in_place
from tpunb.errors import TpunbError
from tpunb.protocol.runs import RunRecord
from tpunb.store.export import Export
from tpunb.store.query import SessionPlace

if TYPE_CHECKING:
    from tpunb.client.cluster import Cluster


def export_of_run(run: RunRecord, patterns: Sequence[str]) -> Export:
    if not run.kept:
        raise TpunbError(
            f"The run {run.id} kept no files.", "Leave out --run, for those of its session's saves."
        )
    place = _place_of(run.kept)
    return Export(**dict(place), patterns=list(patterns), runs=[(run.id, 0)], has_saves=False)


def export_of_session(
    place: SessionPlace, is_known: bool, runs: Sequence[RunRecord], patterns: Sequence[str]
) -> Export:
    """If this machine has forgotten the session, its last run that kept files knows the store."""
    kept = [(run, _place_of(run.kept)) for run in runs if run.kept]
    if kept and not is_known:
        place = kept[-1][1]
    own = [(run.id, run.ended or run.started) for run, there in kept if there.store == place.store]
    return Export(**dict(place), patterns=list(patterns), runs=own)


def fetch_stored(
    cluster: Cluster, export: Export, to: Path, overwrite: bool
) -> tuple[list[Path], str]:
    """Returns the files, and where they came from in words."""
    answer = ask_head(cluster._target, export).value
    origin = " and ".join(dict.fromkeys(answer["origins"]))
    if not cluster._target.is_this_machine:
        return fetch_from_head(cluster, answer["folder"], to, overwrite, False), origin
    folder = Path(answer["folder"])
    try:
        staged = {
            to / path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()
        }
        return put_in_place(staged, overwrite), origin
    except OSError as error:
        raise TpunbError(
            f"Cannot write {error.filename or to}: {error.strerror}.", "Choose a folder with --to."
        ) from None
    finally:
        shutil.rmtree(folder)


def fetch_from_head(
    cluster: Cluster, folder: str, to: Path, overwrite: bool, is_only_copy: bool
) -> list[Path]:
    """Through a short-lived driver. The folder is then deleted, unless a failure would lose it."""
    with cluster.driver(name=f"fetch-{secrets.token_hex(3)}") as head:
        if head.run(f"import os, shutil; os.path.isdir({folder!r})").hosts[0].value != "True":
            return []
        head.run(f"os.chdir({folder!r})")
        files = None
        try:
            files = head.fetch(".", to, overwrite=overwrite)
            return files
        finally:
            if files or not is_only_copy:
                head.run(f"os.chdir('/'); shutil.rmtree({folder!r})")


def _place_of(kept: str) -> SessionPlace:
    """`kept` is STORE/OWNER/NAME/kept/RUN."""
    store, owner, name, _, _ = kept.rsplit("/", 4)
    return SessionPlace(store=store, owner=unquote(owner), name=name)
