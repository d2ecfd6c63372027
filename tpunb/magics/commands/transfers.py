"""The magics that move variables, code, files and packages."""

from __future__ import annotations

import argparse
import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class

from tpunb._util.units import format_bytes, plural
from tpunb.client.notebook.arguments import LineParser, split_names, split_words
from tpunb.client.notebook.current import directed, in_use, remotes_in_use
from tpunb.client.notebook.lines import PUSH, SYNC
from tpunb.errors import TpunbError
from tpunb.magics.display.progress import showing_progress
from tpunb.magics.remotes import remote_for

if TYPE_CHECKING:
    from tpunb.client.remote import Remote

_PULL = LineParser("%tpu_pull", "NAME… [--host N] [--driver]", driver=True)
_PULL.add_argument("names", nargs="+")
_PULL.add_argument("--host", "--hosts")

_FETCH = LineParser(
    "%tpu_fetch",
    "PATH… [--to FOLDER] [--host N] [--overwrite] [--run ID] [--name SESSION] [--driver]",
    driver=True,
)
_FETCH.add_argument("paths", nargs="+")
_FETCH.add_argument("--to", default=".")
_FETCH.add_argument("--host", "--hosts")
_FETCH.add_argument("--overwrite", action="store_true")
_FETCH.add_argument("--run")
_FETCH.add_argument("--name")
_UPLOAD = LineParser("%tpu_upload", "PATH… [--to FOLDER] [--driver]", driver=True)
_UPLOAD.add_argument("paths", nargs="+")
_UPLOAD.add_argument("--to")


@magics_class
class TransferMagics(Magics):
    shell: InteractiveShell

    @line_magic
    def tpu_push(self, line: str) -> None:
        """%tpu_push NAME… [--scatter | --sharding EXPRESSION] [--driver]

        Copy the notebook's variables to every host.

        --scatter              Give host N item N of each.
        --sharding EXPRESSION  Make global arrays. The hosts evaluate it: a Sharding, a pytree of
                               them, or P("data") over their variable `mesh`.
        --driver               Copy to the driver instead.

        Example:
            %tpu_push lr sizes
            %tpu_push batch --sharding P("data")
        """
        options = PUSH.parse(line)
        if options.scatter and options.sharding:
            PUSH.error("choose --scatter or --sharding")
        remote = remote_for(self.shell, options.driver)
        push(self.shell, remote, options.names, options.scatter, options.sharding)

    @line_magic
    def tpu_pull(self, line: str) -> None:
        """%tpu_pull NAME… [--host N] [--driver]

        Copy variables here. A sharded array arrives whole, as NumPy. A value that differs between
        hosts arrives as a PerHost dict.

        --host, --hosts N  Take only this host's value, or these hosts', as in 0,2-3.
        --driver           Copy from the driver instead.

        Example:
            %tpu_pull loss params
        """
        options = _PULL.parse(line)
        pull(self.shell, remote_for(self.shell, options.driver), options.names, options.host)

    @line_magic
    def tpu_sync(self, line: str) -> None:
        """%tpu_sync [PATH…] [--exclude PATTERN…] [--off]

        Ship folders or files to the slice and the driver, and from now on their changes before each
        cell. Their modules can be imported, and are reloaded when edited. .gitignore is honoured.

        PATH…               By default this folder.
        --exclude PATTERN…  Leave these out, as a .gitignore would.
        --off               Stop shipping these paths, or all. The hosts keep what they have.

        Example:
            %tpu_sync src
        """
        options = SYNC.parse(line)
        remote_for(self.shell)
        for remote in remotes_in_use():
            if not options.off:
                sync(self.shell, remote, options.paths or ["."], options.exclude)
                continue
            for path in options.paths or [None]:
                remote.unsync(path)
            print(f"Still synced: {', '.join(map(str, remote.synced)) or 'nothing'}.")

    @line_magic
    def tpu_upload(self, line: str) -> None:
        """%tpu_upload PATH… [--to FOLDER] [--driver]

        Copy data to every host's disk, once, whatever its size. It goes with the slice.

        --to FOLDER  Where on the hosts. By default a path below this folder is the same there.
        --driver     Copy to the driver instead.

        Example:
            %tpu_upload data/train.npy
        """
        options = _UPLOAD.parse(line)
        remote = remote_for(self.shell, options.driver)
        for typed in options.paths:
            whole = os.path.expanduser(typed)
            for path in [whole] if os.path.exists(whole) else sorted(glob.glob(whole)) or [whole]:
                with showing_progress(self.shell, remote, f"Uploading {path}"):
                    names = remote.upload(path, options.to)
                print(f"Uploaded {plural(len(names), 'file')}: {_first_few(names)}")

    @line_magic
    def tpu_fetch(self, line: str) -> None:
        """%tpu_fetch PATH… [--to FOLDER] [--host N] [--overwrite] [--run ID] [--name SESSION]
                         [--driver]

        Copy files, folders or globs here from the hosts. A file that differs between hosts lands
        under host-N/. With no slice held, they come from the newest save or run that has them.

        --to FOLDER        Where to write. By default this folder.
        --host, --hosts N  Only this host, or these, as in 0,2-3.
        --overwrite        Replace files here that differ, which otherwise stop the copy.
        --run ID           Take what that run kept with --keep, from the store.
        --name SESSION     Take that session's, from the store.
        --driver           Copy from the driver instead.

        Example:
            %tpu_fetch logs/*.txt --to results --host 0
        """
        options = _FETCH.parse(line)
        if not options.driver and (options.run or options.name or not _holds_anything()):
            return _fetch_from_store(options)
        remote = remote_for(self.shell, options.driver)
        for path in options.paths:
            with showing_progress(self.shell, remote, f"Fetching {path}"):
                files = remote.fetch(
                    path, options.to, hosts=options.host, overwrite=options.overwrite
                )
            print(_describe_fetched(files))

    @line_magic
    def tpu_pip(self, line: str) -> None:
        """%tpu_pip [install] PACKAGE… | -r FILE [OPTIONS]

        Install packages on every host, for this slice alone. It takes pip's options.

        -r FILE        Install what this file, on the notebook's machine, lists.
        -e PATH        Install a synced project, so that edits to it take effect.
        --driver       Install for the driver instead.

        Example:
            %tpu_pip optax einops>=0.8
        """
        from tpunb.magics.display.stage_view import StageView

        words = split_words(line)
        remote = remote_for(self.shell, "--driver" in words)
        with StageView(self.shell) as view:
            done = remote.pip(
                *(word for word in words if word != "--driver"), on_stage=view.on_stage
            )
            lines = [
                f"Installed {', '.join(done.pins)}."
                if done.pins
                else "The hosts have that already."
            ]
            if done.stale:
                lines.append(
                    f"Run %tpu_restart to use the new {', '.join(done.stale)}, which the "
                    "hosts had imported."
                )
            view.finish("\n".join(lines))


def push(
    shell: InteractiveShell,
    remote: Remote,
    typed: Iterable[str],
    scatter: bool = False,
    sharding: str | None = None,
) -> None:
    names = split_names(typed)
    if missing := [name for name in names if name not in shell.user_ns]:
        raise TpunbError(
            f"This notebook has no variable {missing[0]!r}.", "Define it in a plain cell first."
        )
    variables = {name: shell.user_ns[name] for name in names}
    with showing_progress(shell, remote, f"Pushing {', '.join(names)}"):
        if sharding:
            remote.push_sharded(sharding, **variables)
        else:
            (remote.scatter if scatter else remote.push)(**variables)


def pull(shell: InteractiveShell, remote: Remote, typed: Iterable[str], hosts: Any) -> None:
    from tpunb.client.results import PerHost

    pulled = {}
    for name in split_names(typed):
        with showing_progress(shell, remote, f"Pulling {name}"):
            pulled[name] = remote.pull(name, hosts)
    shell.user_ns.update(pulled)  # all or none
    for name, value in pulled.items():
        if isinstance(value, PerHost):
            print(f"{name} differs between hosts, so it is a dict by host. --host N takes one.")


def sync(
    shell: InteractiveShell, remote: Remote, paths: Iterable[str], exclude: list[str] | None
) -> None:
    for path in paths:
        with showing_progress(shell, remote, f"Syncing {path}"):
            count = remote.sync(path, exclude=exclude)
        where = "this folder" if path == "." else path
        print(f"Synced {plural(count, 'file')} from {where}. Changes follow before each cell.")


def _first_few(paths: list[Any]) -> str:
    shown = ", ".join([*map(str, paths[:4]), *["…"] * (len(paths) > 4)])
    return os.fsencode(shown).decode(errors="backslashreplace")


def _holds_anything() -> bool:
    from tpunb.client.notebook.choices import held_slice

    return bool(directed.get() or held_slice() or (in_use.driver and not in_use.slice))


def _fetch_from_store(options: argparse.Namespace) -> None:
    from tpunb.client.notebook.choices import cluster_in_use

    if options.host:
        raise TpunbError("--host needs a held slice.", "In the store, write host-N/PATH instead.")
    name = options.name or (in_use.slice.name if in_use.slice and not options.run else None)
    files, origin = cluster_in_use()._fetch(
        name, options.paths, options.to, options.run, options.overwrite
    )
    print(_describe_fetched(files, f", from {origin}"))


def _describe_fetched(files: list[Path], origin: str = "") -> str:
    size = format_bytes(sum(file.stat().st_size for file in files))
    return f"Fetched {plural(len(files), 'file')}, {size}{origin}: {_first_few(files)}"
