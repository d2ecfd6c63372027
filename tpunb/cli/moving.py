"""The commands that move values, code, files and packages."""

from __future__ import annotations

import ast
import contextlib
import io
import json
import math
import re
import reprlib
from pathlib import Path
from typing import Any

import click

from tpunb._util.units import plural
from tpunb.cli.common import Terminal, on_a_slice
from tpunb.errors import ReservationError, SaveError, TpunbError

_SUFFIXES = (".json", ".npy", ".npz")
_NUMBERS_WITH_COMMAS = re.compile(r"\s*[-+]?[\d.]+(,[\d.]+)+\s*")


@click.command()
@click.argument("paths", nargs=-1)
@click.option("--exclude", multiple=True, help="A pattern to leave out, as in a .gitignore.")
@click.option("--off", is_flag=True, help="Stop syncing these paths, or all.")
@on_a_slice
def sync(terminal: Terminal, paths: tuple[str, ...], exclude: tuple[str, ...], off: bool) -> None:
    """Ship folders, by default this one, and from now on their changes before each run."""
    held = terminal.held()
    for path in paths or [None]:
        held.unsync(path) if off else held.sync(path or ".", exclude=exclude or None)
    synced = list(map(str, held.synced))
    terminal.say(f"Synced: {', '.join(synced) or 'nothing'}.", synced=synced)


@click.command()
@click.argument("items", nargs=-1, required=True, metavar="NAME=VALUE|NAME=@FILE…")
@click.option("--sharding", help="Make global arrays, as in P('data').")
@on_a_slice
def push(terminal: Terminal, items: tuple[str, ...], sharding: str | None) -> None:
    """Set variables on every host. A value is JSON or text, and a file .json, .npy or .npz."""
    values, held = dict(map(_read_item, items)), terminal.held()
    held.push_sharded(sharding, **values) if sharding else held.push(**values)
    said = [f"{name} = {_in_brief(value)}" for name, value in values.items()]
    terminal.say("\n".join(said), pushed=list(values))


@click.command()
@click.argument("variable")
@click.option("--host", help="Take only this host's value.")
@click.option(
    "--to", type=click.Path(dir_okay=False, path_type=Path), help="A .json, .npy or .npz file."
)
@on_a_slice
def pull(terminal: Terminal, variable: str, host: str | None, to: Path | None) -> None:
    """Print a variable as JSON, or write it to a file. One that differs is an object by host."""
    if to and to.suffix.lower() not in _SUFFIXES:
        raise TpunbError(f"--to takes a .json, .npy or .npz file, not {to.name}.")
    value = terminal.held().pull(variable, host)
    if not to:
        return terminal.say(json.dumps(plain := _as_json(value)), value=plain)
    try:
        _write(to, value)
    except (OSError, ValueError, TypeError) as error:
        raise TpunbError(
            f"Cannot write {variable} to {to}: {error}", "An .npz takes a tree of arrays."
        ) from None
    terminal.say(f"Wrote {to}.", files=[str(to)])


@click.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--to", required=True, help="The name of the slice that gets them.")
@click.option("--mesh", multiple=True, help="The axes that their mesh gets: data=8,model=4.")
@on_a_slice
def copy(terminal: Terminal, names: tuple[str, ...], to: str, mesh: tuple[str, ...]) -> None:
    """Copy variables from this slice's hosts to another's, resharded."""
    from tpunb.client.slice import Slice
    from tpunb.protocol.reports import describe_copy

    source = terminal.held()
    if not isinstance(other := terminal.cluster.attach(to), Slice):
        raise ReservationError(f"You hold no slice named {to} on {source.cluster_name}.")
    done = source.copy_to(other, *names, mesh=mesh)
    terminal.facts.update(kept=done.kept, lost=done.lost)
    if done.lost:
        raise SaveError(describe_copy(done, other.name))
    terminal.say(describe_copy(done, other.name))


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--to", default=".", help="The folder to write into.")
@click.option("--host", "hosts", help="Only these hosts, like 0,2-3.")
@click.option("--overwrite", is_flag=True, help="Replace files here that differ.")
@click.option("--run", help="Take what this run kept with --keep: its id, or last.")
@on_a_slice
def fetch(
    terminal: Terminal,
    paths: tuple[str, ...],
    to: str,
    hosts: str | None,
    overwrite: bool,
    run: str | None,
) -> None:
    """Copy files, folders or globs here: from the hosts, or with no slice held from the store."""
    held, origin = None, ""
    with contextlib.suppress(ReservationError):
        held = None if run else terminal.held()
    if held:
        files = [
            f for path in paths for f in held.fetch(path, to, hosts=hosts, overwrite=overwrite)
        ]
    elif hosts:
        raise TpunbError("--host needs a held slice.", "In the store, write host-N/PATH instead.")
    else:
        name, target = (terminal.name, None) if run else terminal.last_session()
        files, source = terminal.connect(target)._fetch(name, paths, to, run, overwrite)
        origin = f", from {source}"
    terminal.say(
        f"Fetched {plural(len(files), 'file')} into {to}{origin}.", files=list(map(str, files))
    )


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--to", help="The folder on the hosts.")
@on_a_slice
def upload(terminal: Terminal, paths: tuple[str, ...], to: str | None) -> None:
    """Copy data to every host's disk, once, whatever its size."""
    held = terminal.held()
    files = [file for path in paths for file in held.upload(path, to)]
    terminal.say(f"Uploaded {plural(len(files), 'file')}.", files=files)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED)
@on_a_slice
def pip(terminal: Terminal, words: tuple[str, ...]) -> None:
    """Install packages on every host. It takes what follows `pip install`."""
    done = terminal.held().pip(*words)
    stale = f" tpunb restart loads the new {', '.join(done.stale)}." * bool(done.stale)
    terminal.say(f"Installed {', '.join(done.pins) or 'nothing new'}.{stale}", installed=done.pins)


def _read_item(item: str) -> tuple[str, Any]:
    name, has_value, text = item.partition("=")
    if not has_value:
        raise TpunbError(f"{item[:40]!r} has no value.", "Write NAME=VALUE or NAME=@FILE.")
    if text.startswith("@"):
        return name.strip(), _read_file(Path(text[1:]).expanduser())
    if _NUMBERS_WITH_COMMAS.fullmatch(text):
        raise TpunbError(
            f"{item[:40]} could be one number or several.",
            "Write a number with no comma, as in 1000 or 0.5, and a list in brackets.",
        )
    for parse in (json.loads, ast.literal_eval):
        try:
            return name.strip(), parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return name.strip(), text


def _in_brief(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{value.dtype}{list(value.shape)}"
    return reprlib.repr(value)


def _read_file(path: Path) -> Any:
    import numpy as np

    if path.suffix.lower() not in _SUFFIXES:
        raise TpunbError(
            f"push reads a .json, .npy or .npz file, not {path.name}.",
            "Send another file with: tpunb upload",
        )
    try:
        if path.suffix.lower() == ".json":
            return json.loads(path.read_bytes())
        loaded = np.load(path)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError) as error:
        raise TpunbError(
            f"Cannot read {path}: {error}", "Give a .json, .npy or .npz file."
        ) from None


def _write(path: Path, value: Any) -> None:
    import numpy as np

    buffer = io.BytesIO()  # so that a value which does not fit the format leaves the file alone
    if path.suffix.lower() == ".json":
        buffer.write(json.dumps(_as_json(value)).encode())
    elif path.suffix.lower() == ".npy":
        np.save(buffer, _portable(value), allow_pickle=False)
    else:
        np.savez(buffer, **_leaves(value, ""))
    path.write_bytes(buffer.getbuffer())


def _portable(value: Any) -> Any:
    """NumPy's files would hold bfloat16 and its like as bare bytes."""
    import numpy as np

    if (array := np.asarray(value)).dtype.hasobject:
        raise ValueError(f"a {type(value).__name__} is no array")
    return array.astype("f4") if array.dtype.type.__module__ == "ml_dtypes" else array


def _leaves(tree: Any, path: str) -> dict[str, Any]:
    if not isinstance(tree, dict | list | tuple):
        return {path.lstrip("/") or "value": _portable(tree)}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, child in children for k, v in _leaves(child, f"{path}/{key}").items()}


def _as_json(value: Any) -> Any:
    """What JSON lacks, such as NaN or an object, becomes its text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _as_json(child) for key, child in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(_as_json, value))
    is_plain = (
        value is None
        or isinstance(value, int | str)
        or (isinstance(value, float) and math.isfinite(value))
    )
    return value if is_plain else repr(value)
