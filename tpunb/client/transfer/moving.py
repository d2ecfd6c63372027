"""The part of a `Slice` or a `Driver` that moves variables, code, files and packages."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tpunb._util.hostsets import parse_hosts
from tpunb.client.attachment import ANSWER_S, Attachment
from tpunb.client.connection import Call
from tpunb.client.reserving import registry
from tpunb.client.stages import follow_stages, print_long_waits
from tpunb.client.transfer.requirements import install_request, on_the_hosts
from tpunb.client.transfer.stream import Transfer
from tpunb.client.transfer.sync import SyncedFolder, find_root, locate
from tpunb.client.transfer.upload import upload_files
from tpunb.clusters.target import OnStage
from tpunb.errors import stopped
from tpunb.protocol import messages as m


class Moving(Attachment):
    def push(self, /, **values: Any) -> None:
        """Sets variables on every host.

        Args:
            **values: The values, by the names that they get there.

        Example:
            tpu_slice.push(lr=0.1, sizes=[512, 256])
        """
        self._push(values)

    def scatter(self, /, **values: Any) -> None:
        """Gives host N item N of each value.

        Args:
            **values: By name: a list, tuple, range, array or `PerHost`, with an item for each host.

        Raises:
            TpunbError: A value does not have exactly one item for each host.

        Example:
            tpu_slice.scatter(seed=range(len(tpu_slice.hosts)))
        """
        self._push(values, scatter=True)

    def push_sharded(self, sharding: str, /, **values: Any) -> None:
        """Makes global JAX arrays, and sends each host only its parts.

        Args:
            sharding: An expression that the hosts evaluate: a `Sharding`, a pytree of them, or a
                `PartitionSpec` over their variable `mesh`.
            **values: Arrays or pytrees of arrays, by the names that they get there.

        Example:
            tpu_slice.run("import jax; mesh = jax.sharding.Mesh(jax.devices(), 'data')")
            tpu_slice.push_sharded("P('data')", batch=numpy.zeros((64, 128)))
        """
        self._push(values, sharding=sharding)

    def pull(self, name: str, host: str | int | Iterable[int] | None = None) -> Any:
        """Copies a variable from the hosts. A JAX array arrives whole, as NumPy.

        Args:
            name: The variable's name.
            host: Take only this host's value, or these hosts', as in `"0,2-3"`. By default all.

        Returns:
            The value, or a `PerHost` if it differs between those hosts or only some have it.

        Raises:
            TpunbError: None of those hosts has the variable.

        Example:
            loss = tpu_slice.pull("loss", host=0)
        """
        from tpunb.client.transfer.pull import pull_variable

        wanted = parse_hosts("all" if host is None else host, len(self.hosts))
        is_whole = host is None or self.status().state != "host lost"
        with self._transfer() as transfer:
            asked = range(len(self.hosts)) if is_whole else wanted
            variables = pull_variable(transfer, name, self.side, asked, wanted)
        value = variables.pop(name)
        self.side.namespace.update(variables)  # what a pulled function reads, if it is missing
        return value

    def sync(
        self, path: str | os.PathLike[str] = ".", *, exclude: Iterable[str] | str | None = None
    ) -> int:
        """Ships a folder or a file, and from now on its changes before each cell.

        The hosts can import its modules, and reload those that change. `.gitignore` is honoured.

        Args:
            path: The folder or file. By default the working folder.
            exclude: Patterns to leave out, as in a `.gitignore`. By default those given last.

        Returns:
            How many files were sent.

        Example:
            tpu_slice.sync("src")
        """
        root = find_root(path)
        if exclude is None:
            exclude = self._synced[root].exclude if root in self._synced else ()
        folder = SyncedFolder(root, Path.cwd(), [exclude] if isinstance(exclude, str) else exclude)
        sent = folder.ship_changes(self._transfer)
        self._synced[folder.root] = folder
        self._remember_synced()
        return sent

    @property
    def synced(self) -> list[Path]:
        """The folders and files whose changes are shipped before each cell."""
        return list(self._synced)

    def unsync(self, path: str | os.PathLike[str] | None = None) -> None:
        """Stops shipping changes. The hosts keep what they have.

        Args:
            path: A path that was given to `sync`. By default all of them.

        Example:
            tpu_slice.unsync("src")
        """
        for root in self.synced if path is None else [locate(path)]:
            self._synced.pop(root, None)
        self._remember_synced()

    def upload(self, path: str | os.PathLike[str], to: str | None = None) -> list[str]:
        """Copies a file or a folder of data to every host's disk, once, whatever its size.

        Args:
            path: The file or folder here.
            to: The folder on the hosts to put it in. By default one below the working folder keeps
                its relative path, and any other goes at the top.

        Returns:
            Each file's path on the hosts.

        Example:
            tpu_slice.upload("data/train.npy")
        """
        with self._transfer() as transfer:
            return upload_files(transfer, locate(path), to)

    def fetch(
        self,
        path: str | os.PathLike[str],
        to: str | os.PathLike[str] = ".",
        *,
        hosts: str | int | Iterable[int] | None = None,
        overwrite: bool = False,
    ) -> list[Path]:
        """Copies files from the hosts. One that differs between them lands under `host-N/`.

        Args:
            path: A file, a folder or a glob on the hosts.
            to: The folder here to write into.
            hosts: Only these hosts, as in `2`, `[0, 2]` or `"0,2-3"`. By default all.
            overwrite: Replace files here that differ.

        Returns:
            The files that were written.

        Raises:
            TpunbError: No file matches, or one here would change without `overwrite`.

        Example:
            files = tpu_slice.fetch("logs/*.txt", to="results", hosts=0)
        """
        from tpunb.client.transfer.fetch import fetch_files

        chosen = parse_hosts("all" if hosts is None else hosts, len(self.hosts))
        with self._transfer() as transfer:
            return fetch_files(transfer, os.fspath(path), chosen, Path(to).expanduser(), overwrite)

    def pip(self, *arguments: str, on_stage: OnStage | None = None) -> m.Installed:
        """Installs packages on every host, or on none, into a folder that goes with the slice.

        Args:
            *arguments: The words after `pip install`: packages and pip's options. A file that
                `-r` or `-c` names is one here, and a project or a wheel must be synced.
            on_stage: Follows progress, as for `Cluster.reserve`.

        Returns:
            The `pins` that were installed, and the `stale` modules: those that were imported
            already, and need a `restart` to change.

        Example:
            tpu_slice.pip("optax", "einops>=0.8").pins
        """
        return self._install(install_request(arguments), on_stage or print_long_waits())

    def _install(self, request: m.Install, on_stage: OnStage) -> m.Installed:
        request = on_the_hosts(request, self._synced.values())
        self._ship_changes()
        return self._ask_until_stopped(request, on_stage, "Nothing was installed.")

    def _ask_until_stopped(self, request: m.RequestBody, on_stage: OnStage, if_stopped: str) -> Any:
        call = Call(request)
        try:
            return follow_stages(self._control.send(call), on_stage)
        except KeyboardInterrupt:
            self._control.ask(m.Interrupt(request=call.id), ANSWER_S)
            raise stopped(f"Stopped. {if_stopped}") from None

    def _push(self, values: dict[str, Any], **how: Any) -> None:
        from tpunb.client.transfer.push import push_variables

        self._ship_changes()  # an object's class may be in a synced module
        with self._transfer() as transfer:
            push_variables(transfer, values, self.side, self.hosts, **how)

    def _ship_changes(self) -> None:
        for folder in self._synced.values():
            folder.ship_changes(self._transfer)

    def _remember_synced(self) -> None:
        """Or the hosts would go on with old code after a restart of the notebook's kernel."""
        self._record.note_synced(self._synced.values())
        registry.update(self._record)

    def _transfer(self) -> Transfer:
        if self._control.ended:
            raise self._control.ended.with_traceback(None)
        return Transfer(self._bulk, self.on_progress)
