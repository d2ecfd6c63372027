"""The commands that run code on a held slice, and look after it while it runs."""

from __future__ import annotations

import os
import sys
import time
import tokenize
from typing import TYPE_CHECKING, Any

import click

from tpunb.cli.common import CODE_FAILED, HOST_LOST, STOPPED, TIMED_OUT, Terminal, on_a_slice
from tpunb.errors import CellError, ReservationError, TpunbError

if TYPE_CHECKING:
    from tpunb.client.cells import RunningCell
    from tpunb.client.slice import Slice

_POLL_S = 0.1


@click.command()
@click.argument("words", nargs=-1, metavar="[FILE | -] [-- ARGUMENTS]")
@click.option("-c", "code", help="The code itself.")
@click.option("--hosts", help="Only these, like 0,2-3.")
@click.option("--show", help="Show only these hosts' output.")
@click.option("--timeout", help="Stop it after this long, and fail.")
@click.option("--background", is_flag=True, help="Return once it has begun.")
@click.option("--then", help="With --background: hibernate or release when it ends.")
@click.option("--keep", multiple=True, help="With --background: a path to put in the store first.")
@click.option("--resume", is_flag=True, help="After a lost host, load the newest save and go on.")
@on_a_slice
def run(terminal: Terminal, words: tuple[str, ...], code: str | None, **options: Any) -> None:
    """Run a file, -c or standard input on every host, in the slice's lasting namespace."""
    from tpunb._util.hostsets import parse_hosts
    from tpunb.client.reserving.options import background_request
    from tpunb.client.showing import choose_shown
    from tpunb.protocol import messages as m

    if (options["then"] or options["keep"]) and not options["background"]:
        raise TpunbError(
            "--then and --keep are for a run that nobody waits for.", "Add --background."
        )
    after = background_request(options["then"], options["keep"]) if options["background"] else None
    argv = ["-c", *words] if code is not None else list(words or ["-"])
    source = _read(argv[0]) if code is None else code
    held = terminal.held()
    hosts = parse_hosts(options["hosts"] or "all", len(held.hosts))
    show = choose_shown(options["show"], hosts, len(held.hosts))
    can_answer = not (after or terminal.as_json) and argv[0] != "-" and sys.stdin.isatty()
    watching = m.Watching(show=show, can_answer=can_answer)
    cell = held.prepare(
        source,
        hosts,
        options["timeout"],
        label=argv[0],
        resume=options["resume"],
        watching=watching,
        background=after,
        argv=argv,
    )
    if after:
        _leave_running(terminal, held, cell)
    else:
        _follow(terminal, held, cell, show or hosts)


@click.command()
@on_a_slice
def wait(terminal: Terminal) -> None:
    """Follow the running cell to its end, or say how the last run ended. Ctrl-C stops it."""
    try:
        held = terminal.held()
    except ReservationError:  # as after --then
        name, target = terminal.last_known
        if not (runs := terminal.connect(target).runs(name)):
            raise
        return _report_record(terminal, runs[-1].record)
    if found := held.rejoin():
        from tpunb.client.showing import shown_hosts

        return _follow(terminal, held, found[0], shown_hosts(found[1].run, held))
    if record := held.status().last_run:
        return _report_record(terminal, record)
    terminal.say("No cell is running.", run=None)


@click.command()
@on_a_slice
def stop(terminal: Terminal) -> None:
    """Stop the running cell at a common step. Run it again to interrupt the hosts at once."""
    from tpunb.client.stopping import stop_running_cell

    stopped = stop_running_cell(terminal.held())
    terminal.say("Stopped." if stopped else "No cell is running.", stopped=stopped)


@click.command()
@click.argument("names", nargs=-1, required=True)
@on_a_slice
def check(terminal: Terminal, names: tuple[str, ...]) -> None:
    """Tell whether variables are equal on all hosts. It exits with 1 if one is not."""
    found = terminal.held().check(*names)
    lines = [difference or f"{name} is equal on all hosts." for name, difference in found.items()]
    terminal.say("\n".join(lines), differences=found)
    terminal.exit_code = int(any(found.values()))


@click.command()
@on_a_slice
def stacks(terminal: Terminal) -> None:
    """Show where each host is now, even if it hangs."""
    from tpunb.protocol.reports import describe_stacks

    by_host = terminal.held().stacks()
    terminal.say(describe_stacks(by_host), stacks=by_host)


@click.command()
@on_a_slice
def shell(terminal: Terminal) -> None:
    """Open IPython, with every cell going to the slice."""
    import IPython

    from tpunb.client.notebook.current import in_use

    if terminal.as_json:
        raise TpunbError("tpunb shell has no --json.", "Use tpunb run.")
    held = in_use.slice = in_use.found_again = terminal.held()
    in_use.cluster, os.environ["TPUNB_AUTO"] = terminal.cluster, "1"
    click.echo(
        f"Cells run on {held.name}, a {held.size}. %%local keeps one here. Leaving keeps the slice."
    )
    IPython.start_ipython(["--ext=tpunb", "--no-banner", "--no-confirm-exit"])


def _read(path: str) -> str:
    try:
        if path != "-":
            with tokenize.open(path) as file:
                return file.read()
        if sys.stdin.isatty():
            raise TpunbError("There is no code to run.", "Give a file or -c CODE, or pipe it in.")
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except (OSError, SyntaxError, UnicodeError) as error:
        raise TpunbError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None


def _leave_running(terminal: Terminal, held: Slice, cell: RunningCell) -> None:
    """Without reading its output, which is then there for `tpunb wait`."""
    before = held.status().last_run
    held.launch(cell, lambda _: cell.send_unwatched())
    status = held.status()
    while status.state == "ready" and status.last_run == before and not cell.done:
        time.sleep(_POLL_S / 5)
        status = held.status()
    run = (
        status.last_run
        if status.last_run and (not before or before.id != status.last_run.id)
        else None
    )
    said = f"Running as {run.id}." if run else "Queued behind the cell that is running."
    terminal.say(f"{said} tpunb wait follows it.", run=run and run.id)


def _follow(terminal: Terminal, held: Slice, cell: RunningCell, shown: list[int]) -> None:
    from tpunb.cli.printing import Printer
    from tpunb.client.showing import ask_user

    cell.on_output = Printer(shown, notes_only=terminal.as_json).show
    cell.on_question = lambda question: ask_user(question, len(held.hosts))
    try:
        held.finish(cell)
    except CellError as error:
        if not error.result:
            raise
        codes = [raised.exit_code for raised in error.result.errors]
        terminal.exit_code = TIMED_OUT if error.is_timeout else max(codes)
        if terminal.exit_code:
            raise
    finally:
        terminal.facts["hosts"] = _by_host(cell)


def _by_host(cell: RunningCell) -> list[dict[str, Any]]:
    result = cell.result_so_far()
    return [
        {
            "host": host,
            "stdout": own.stdout,
            "stderr": own.stderr,
            "value": own.value,
            "error": own.error and own.error.model_dump(include={"name", "message", "traceback"}),
        }
        for host, own in result.hosts.items()
    ]


def _report_record(terminal: Terminal, record: Any) -> None:
    codes = {"failed": CODE_FAILED, "lost": HOST_LOST, "stopped": STOPPED}
    terminal.exit_code = codes.get(record.outcome, 0)
    said = f"The last run, {record.id}, ended as: {record.outcome}. {record.brief().error}"
    terminal.say(said.strip(), run=record.id)
