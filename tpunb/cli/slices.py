"""The commands about slices that are held."""

from __future__ import annotations

import json
import sys

import click

import tpunb
from tpunb.cli.common import Terminal, exit_code_of, on_a_slice, report
from tpunb.client.notebook.advice import in_commands
from tpunb.errors import TpunbError


@click.command()
@click.option("--cluster", help="By default TPUNB_CLUSTER or local, and wherever you hold slices.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, of your own slices.")
def status(cluster: str | None, as_json: bool) -> None:
    """Show the slices and who holds them."""
    from tpunb.client.notebook.overview import describe_cluster, slice_facts
    from tpunb.client.reserving import registry
    from tpunb.client.saves import records
    from tpunb.clusters.resolve import resolve_target

    chosen = resolve_target(cluster).name
    others = (
        []
        if cluster
        else [r.target for r in registry.all_records()] + [r.target for r in records.unreleased()]
    )
    code, failed, own = 0, None, []
    for target in dict.fromkeys([chosen, *others]):
        try:
            with tpunb.connect(target) as connected:
                if not as_json:
                    click.echo(in_commands(describe_cluster(connected)))
                for held in connected.holdings() if as_json else ():
                    if held.status and (job := held.job).shape:
                        own.append(
                            slice_facts(job.name, target, job.shape, job.slices, held.status)
                        )
        except TpunbError as error:
            failure = report(error)
            if target == chosen:
                code, failed = exit_code_of(error), failure
    if as_json:
        click.echo(json.dumps({"exit_code": code, "error": failed, "slices": own}))
    sys.exit(code)


@click.command()
@click.argument("slice_", metavar="[NAME]", required=False)
@click.option("--force", is_flag=True, help="Even if it is another owner's.")
@on_a_slice
def release(terminal: Terminal, slice_: str | None, force: bool) -> None:
    """Give back your slice NAME. By default TPUNB_SLICE, or the one from `reserve`."""
    from tpunb.client.notebook.choices import release_by_name, release_on
    from tpunb.client.reserving.names import slice_name, terminal_name
    from tpunb.clusters.resolve import resolve_target

    name = terminal.facts["slice"] = slice_name(slice_ or terminal.name or terminal_name())
    if terminal.target:
        with tpunb.connect(terminal.target) as connected:
            total = release_on(connected, name, force)
    else:
        total = release_by_name(name, resolve_target(None).name, force)
    terminal.say(f"Released {name}.")
    if total:
        click.echo(in_commands(total.strip()), err=True)


@click.command()
@click.argument("name", required=False)
def logs(name: str | None) -> None:
    """Print versions and the logs of your slice NAME, or of all of them, with no secret."""
    from tpunb.client.logs import gather_logs

    click.echo(gather_logs(name))
