"""The commands that reserve a slice, and keep its session."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from tpunb.cli.common import Terminal, cost_options, on_a_cluster, on_a_slice
from tpunb.client.notebook.advice import in_commands
from tpunb.errors import ReservationError, UnconfirmedError

if TYPE_CHECKING:
    from tpunb.protocol.saves import Save


@click.command()
@click.argument("shape", nargs=-1, required=True)
@click.option("--slices", type=int, default=1)
@click.option("--wait", default="30m", help="For a free slice.")
@click.option("--idle", help="It is released after this long idle. By default 60m.")
@click.option("--env", multiple=True, help="NAME[=VALUE].")
@click.option("--pip", multiple=True, help="A package or a requirements file.")
@click.option("--sync", multiple=True, help="A folder whose changes go before each run.")
@click.option("--exclude", multiple=True, help="A pattern to leave out of it.")
@click.option("--guard", help="agree, the default, or detect for very short steps.")
@click.option("--store", help="Where to save: a bucket, a shared folder, head or none.")
@click.option("--autosave", help="How often to save.")
@click.option("--fresh", is_flag=True, help="Leave a hibernated session asleep.")
@click.option("--mesh", multiple=True, help="For a wake on another shape: data=8,model=4.")
@click.option("--without", multiple=True, help="A variable that a wake leaves out.")
@click.option("--force", is_flag=True, help="Take it over from another owner.")
@cost_options
@on_a_cluster
def reserve(terminal: Terminal, shape: tuple[str, ...], **options: Any) -> None:
    """Hold a slice until it is released or idle, or find the one that has this name."""
    from tpunb.client.notebook.overview import describe_slice, slice_facts
    from tpunb.client.reserving.names import terminal_name

    (cluster := terminal.connect())._target.check()
    options["exclude"] = options["exclude"] or None
    held = cluster.reserve(*shape, name=terminal.name or terminal_name(), **options)
    facts = slice_facts(held.name, cluster.name, held.shape, held.slices, held.status())
    terminal.say(
        in_commands(describe_slice(held)), **facts, woken=held.woken.kept if held.woken else []
    )


@click.command()
@click.option("--clear", is_flag=True, help="Drop the variables.")
@on_a_slice
def restart(terminal: Terminal, clear: bool) -> None:
    """Start fresh kernels that keep the variables. After a lost host, load the newest save."""
    from tpunb.protocol.reports import describe_restored

    restored = terminal.held().restart(clear=clear)
    terminal.say(in_commands(describe_restored(restored)), kept=restored.kept, lost=restored.lost)


@click.command()
@click.argument("save_name", required=False)
@on_a_slice
def save(terminal: Terminal, save_name: str | None) -> None:
    """Write the session to its store, as SAVE_NAME if you give one."""
    from tpunb.protocol.reports import describe_save

    made = terminal.held().save(save_name)
    terminal.say(describe_save(made), save=_facts_of(made))


@click.command()
@click.argument("save_name", required=False)
@click.option("--mesh", multiple=True, help="The axes that a saved mesh gets: data=8,model=4.")
@click.option("--without", multiple=True, help="A variable to leave out.")
@on_a_slice
def load(terminal: Terminal, save_name: str | None, **options: Any) -> None:
    """Set the variables that SAVE_NAME holds, or the newest save."""
    from tpunb.protocol.reports import describe_restored

    restored = terminal.held().load(save_name, **options)
    terminal.say(
        in_commands(describe_restored(restored, "")), kept=restored.kept, lost=restored.lost
    )


@click.command()
@click.argument("names", nargs=-1)
@click.option("--mesh", multiple=True, help="On another shape: data=8,model=4.")
@on_a_slice
def rescue(terminal: Terminal, names: tuple[str, ...], mesh: tuple[str, ...]) -> None:
    """Make top-level variables of those of a function whose loop was stopped, or failed."""
    from tpunb.protocol.reports import describe_rescued

    rescued = terminal.held().rescue(*names, mesh=mesh)
    terminal.say(describe_rescued(rescued), kept=rescued.kept, lost=rescued.lost)


@click.command()
@click.option("--yes", is_flag=True, help="Do not ask, if something cannot be saved.")
@on_a_slice
def hibernate(terminal: Terminal, yes: bool) -> None:
    """Save, and give the chips back. Reserving the same name wakes the session."""
    from tpunb.client.notebook import choices

    held, can_ask = terminal.held(), sys.stdin.isatty() and not terminal.as_json
    try:
        said = choices.hibernate(held, can_ask and not yes, None)
    except UnconfirmedError as error:
        if not click.confirm(f"{error.unsaved}\nGive the chips back all the same?", err=True):
            raise
        said = choices.hibernate(held, False, None)
    assert held.ending
    terminal.say(in_commands(said), save=_facts_of(held.ending.save), unsaved=held.ending.unsaved)


@click.command()
@click.option("--delete", multiple=True, help="A save to delete first, or auto for all automatic.")
@click.option("--store", help="Where it is, if that is neither the default nor remembered here.")
@on_a_slice
def saves(terminal: Terminal, delete: tuple[str, ...], store: str | None) -> None:
    """List a session's saves, with or without a slice."""
    from tpunb.client.notebook.overview import describe_saves

    try:
        name, cluster = terminal.held().name, terminal.cluster
    except ReservationError:
        name, target = terminal.last_session()
        cluster = terminal.connect(target)
    left = cluster.saves(name, store=store, delete=delete)
    terminal.say(describe_saves(name, left), saves=list(map(_facts_of, left)))


@click.command()
@click.argument("shape", nargs=-1, required=True)
@click.option("--slices", type=int, default=1)
@click.option("--wait", default="30m", help="For the new slice.")
@click.option("--mesh", multiple=True, help="The axes that a mesh gets there: data=8,model=4.")
@click.option("--without", multiple=True, help="A variable to leave behind.")
@on_a_slice
def resize(terminal: Terminal, shape: tuple[str, ...], **options: Any) -> None:
    """Move the session to another shape. The old slice stays if that fails."""
    from tpunb.protocol.messages import Restored
    from tpunb.protocol.reports import describe_restored

    old = terminal.held()
    new = terminal.cluster.resize(old, *shape, **options)
    moved = new.woken or Restored(kept=[], lost={})
    said = describe_restored(moved, f"{new.name} is now a {new.size}.")
    terminal.say(in_commands(said), kept=moved.kept, lost=moved.lost)


def _facts_of(made: Save | None) -> dict[str, Any] | None:
    if not made:
        return None
    return {"name": made.name, **made.model_dump(include={"size", "variables", "left_out"})}
