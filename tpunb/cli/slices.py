"""The commands about slices that are held."""

from __future__ import annotations

import json
import sys

import click

import tpunb
from tpunb import settings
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
    failed, own = None, []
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
            click.echo(f"{type(error).__name__}: {error}", err=True)
            if target == chosen:
                failed = {"type": type(error).__name__, "message": str(error)}
    if as_json:
        click.echo(json.dumps({"exit_code": int(bool(failed)), "error": failed, "slices": own}))
    sys.exit(int(bool(failed)))


@click.command()
@click.argument("name", required=False)
@click.option("--name", "-n", "named", help="The same as NAME.")
@click.option("--cluster", help="Needed only if you hold that name on several.")
@click.option("--force", is_flag=True, help="Even if it is another owner's.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def release(
    name: str | None, named: str | None, cluster: str | None, force: bool, as_json: bool
) -> None:
    """Give back your slice NAME. By default TPUNB_SLICE, or the one from `reserve`."""
    from tpunb.client.notebook.choices import release_by_name, release_on
    from tpunb.client.reserving.names import slice_name, terminal_name
    from tpunb.clusters.resolve import resolve_target

    wanted = slice_name(name or named or settings.slice_for_commands() or terminal_name())
    try:
        if cluster:
            with tpunb.connect(cluster) as connected:
                total = release_on(connected, wanted, force)
        else:
            total = release_by_name(wanted, resolve_target(None).name, force)
    except TpunbError as error:
        if as_json:
            failure = {"type": type(error).__name__, "message": str(error)}
            click.echo(json.dumps({"exit_code": 1, "error": failure, "slice": wanted}))
        raise
    facts = json.dumps({"exit_code": 0, "error": None, "slice": wanted})
    click.echo(facts if as_json else f"Released {wanted}.")
    if total:  # scripts read the line above
        click.echo(total.strip(), err=True)


@click.command()
@click.argument("name", required=False)
def logs(name: str | None) -> None:
    """Print versions and the logs of your slice NAME, or of all of them, with no secret."""
    from tpunb.client.logs import gather_logs

    click.echo(gather_logs(name))
