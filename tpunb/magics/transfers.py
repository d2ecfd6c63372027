"""The magics that move variables, code, files and packages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class

from tpunb.client.current import remotes_in_use
from tpunb.errors import TpunbError
from tpunb.magics.arguments import LineParser, split_names, split_words
from tpunb.magics.progress import showing_progress
from tpunb.magics.remotes import remote_for
from tpunb.units import format_bytes, plural

if TYPE_CHECKING:
    from tpunb.client.remote import Remote

_PUSH = LineParser("%tpu_push", "NAME… [--scatter | --sharding EXPRESSION] [--driver]", driver=True)
_PUSH.add_argument("names", nargs="+")
_PUSH.add_argument("--scatter", action="store_true")
_PUSH.add_verbatim("--sharding")

_PULL = LineParser("%tpu_pull", "NAME… [--host N] [--driver]", driver=True)
_PULL.add_argument("names", nargs="+")
_PULL.add_argument("--host", "--hosts")

_SYNC = LineParser("%tpu_sync", "[PATH…] [--off]")
_SYNC.add_argument("paths", nargs="*")
_SYNC.add_argument("--off", action="store_true")

_FETCH = LineParser(
    "%tpu_fetch", "PATH… [--to FOLDER] [--host N] [--overwrite] [--driver]", driver=True
)
_FETCH.add_argument("paths", nargs="+")
_FETCH.add_argument("--to", default=".")
_FETCH.add_argument("--host", "--hosts")
_FETCH.add_argument("--overwrite", action="store_true")


@magics_class
class TransferMagics(Magics):
    shell: InteractiveShell

    @line_magic
    def tpu_push(self, line: str) -> None:
        """%tpu_push NAME… [--scatter | --sharding EXPRESSION]

        Copy variables to every host. --scatter gives each host one item, and --sharding makes
        a global array.
        """
        options = _PUSH.parse(line)
        if options.scatter and options.sharding:
            _PUSH.error("choose --scatter or --sharding")
        remote = remote_for(self.shell, options.driver)
        push(self.shell, remote, options.names, options.scatter, options.sharding)

    @line_magic
    def tpu_pull(self, line: str) -> None:
        """%tpu_pull NAME… [--host N]

        Copy variables here. A sharded array arrives whole, as NumPy.
        """
        options = _PULL.parse(line)
        pull(self.shell, remote_for(self.shell, options.driver), options.names, options.host)

    @line_magic
    def tpu_sync(self, line: str) -> None:
        """%tpu_sync [PATH…] [--off]

        Ship a folder, by default this one, and from now on its changes before each cell.
        """
        options = _SYNC.parse(line)
        remote_for(self.shell)
        for remote in remotes_in_use():
            if not options.off:
                sync(self.shell, remote, options.paths or ["."])
                continue
            for path in options.paths or [None]:
                remote.unsync(path)
            print(f"Still synced: {', '.join(map(str, remote.synced)) or 'nothing'}.")

    @line_magic
    def tpu_fetch(self, line: str) -> None:
        """%tpu_fetch PATH… [--to FOLDER] [--host N] [--overwrite]

        Copy files, folders or globs here from the hosts.
        """
        options = _FETCH.parse(line)
        remote = remote_for(self.shell, options.driver)
        for path in options.paths:
            with showing_progress(self.shell, remote, f"Fetching {path}"):
                files = remote.fetch(
                    path, options.to, hosts=options.host, overwrite=options.overwrite
                )
            size = format_bytes(sum(file.stat().st_size for file in files))
            shown = ", ".join([*map(str, files[:4]), *["…"] * (len(files) > 4)])
            print(f"Fetched {plural(len(files), 'file')}, {size}: {shown}")

    @line_magic
    def tpu_pip(self, line: str) -> None:
        """%tpu_pip [install] PACKAGE… | -r FILE

        Install packages on every host, for this slice alone.
        """
        from tpunb.magics.stage_view import StageView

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


def sync(shell: InteractiveShell, remote: Remote, paths: Iterable[str]) -> None:
    for path in paths:
        with showing_progress(shell, remote, f"Syncing {path}"):
            count = remote.sync(path)
        where = "this folder" if path == "." else path
        print(f"Synced {plural(count, 'file')} from {where}. Changes follow before each cell.")
