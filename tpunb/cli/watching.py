"""The commands that show how a slice is doing, and how its runs went."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

import click

from tpunb._util.units import format_bytes, format_duration, format_table
from tpunb.cli.common import Terminal, on_a_cluster, on_a_slice
from tpunb.client.notebook.advice import in_commands

if TYPE_CHECKING:
    from tpunb.client.slice import Slice

_LISTED = 20
_FIRST_SAMPLE_S = 3


@click.command()
@click.option("--once", is_flag=True, help="Print one reading, as it does without a terminal.")
@on_a_slice
def top(terminal: Terminal, once: bool) -> None:
    """Show the monitor as text, with a row for each host. Ctrl-C leaves, and stops nothing."""
    held = terminal.held()
    if once or terminal.as_json or not sys.stdout.isatty():
        text, facts = _reading(held)
        return terminal.say(text, **facts)
    try:
        while True:
            text = _reading(held)[0]
            click.clear()
            click.echo(text)
            time.sleep(1)
    except KeyboardInterrupt:
        pass


@click.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "every", is_flag=True, help="More than 20, and other machines' too.")
@click.option("--tensorboard", help="Write their points to this folder as event files.")
@on_a_cluster
def runs(terminal: Terminal, ids: tuple[str, ...], every: bool, tensorboard: str | None) -> None:
    """List your runs, even of slices that have gone. An id, or `last`, shows that run in full."""
    from tpunb.client.runs.library import find_runs
    from tpunb.client.runs.reports import describe_run, describe_runs

    found = terminal.connect().runs(terminal.name, refresh=every)
    chosen, most = find_runs(found, ids), len(found) if every else _LISTED
    records = [run.record for run in chosen or found]
    text = describe_run(records[0]) if len(chosen) == 1 else describe_runs(records, most)
    shown = records if chosen else [record.brief() for record in records[-most:]]
    terminal.say(
        text, runs=[record.model_dump(exclude={"format", "store", "job_id"}) for record in shown]
    )
    for run in (chosen or found[-most:]) if tensorboard else ():
        if run.series:
            terminal.say(f"Wrote {run.to_tensorboard(str(tensorboard))}.")


def _reading(held: Slice) -> tuple[str, dict[str, Any]]:
    from tpunb.client.notebook.overview import shown_state, slice_facts
    from tpunb.client.runs.reports import last_values
    from tpunb.protocol.metrics import METRICS

    deadline = time.monotonic() + _FIRST_SAMPLE_S
    while not (history := held.metrics_history(5)).times and time.monotonic() < deadline:
        time.sleep(0.2)
    status, chips, metrics = held.status(), history.latest(), [METRICS[n] for n in history.metrics]
    rows = [["HOST", *(metric.title.upper() for metric in metrics)]]
    for host in sorted({chip["host"] for chip in chips}):
        own = [chip for chip in chips if chip["host"] == host]
        rows.append(
            [str(host), *(_spread([chip[m.name] for chip in own], m.unit) for m in metrics)]
        )
    run = status.last_run
    lines = [
        f"{held.name}: {held.size}{' (emulated)' * held.emulated}, {shown_state(status)}. "
        f"Idle time left: {format_duration(status.idle_left_s)}.",
        f"It has cost {held.cost()}.",
        *([f"Run {run.id}  {last_values(run)}".rstrip(), *run.alerts] if run else []),
        *format_table(rows),
        *map(in_commands, history.findings),
    ]
    facts = slice_facts(held.name, held.cluster_name, held.shape, held.slices, status)
    timeless = [{name: value for name, value in chip.items() if name != "time"} for chip in chips]
    return "\n".join(lines), {**facts, "chips": timeless, "findings": history.findings}


def _spread(values: list[float | None], unit: str) -> str:
    """From a host's lowest chip to its highest."""

    def text(value: float) -> str:
        if unit == "bytes":
            return format_bytes(value)
        return f"{value:.3g}" if unit == "steps/s" else f"{value:.0f}{' ' * (unit != '%')}{unit}"

    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys([text(min(known)), text(max(known))])) if known else "-"
