"""The commands about slices that are held."""

from __future__ import annotations

import sys

import click

import tpunb
from tpunb.errors import TpunbError


@click.command()
@click.option("--cluster", help="By default TPUNB_CLUSTER or local, and wherever you hold slices.")
def status(cluster: str | None) -> None:
    """Show the slices and who holds them."""
    from tpunb.client.notebook.overview import describe_cluster
    from tpunb.client.reserving import registry
    from tpunb.client.saves import records
    from tpunb.clusters.resolve import resolve_target

    chosen = resolve_target(cluster).name
    others = (
        []
        if cluster
        else [r.target for r in registry.all_records()] + [r.target for r in records.all_records()]
    )
    failed = False
    for target in dict.fromkeys([chosen, *others]):
        try:
            with tpunb.connect(target) as connected:
                click.echo(describe_cluster(connected))
        except TpunbError as error:
            click.echo(f"{type(error).__name__}: {error}", err=True)
            failed |= target == chosen
    sys.exit(int(failed))


@click.command()
@click.argument("name")
@click.option("--cluster", help="Needed only if you hold that name on several.")
@click.option("--force", is_flag=True, help="Even if it is another owner's.")
def release(name: str, cluster: str | None, force: bool) -> None:
    """Give back the slice that you hold as NAME."""
    from tpunb.client.notebook.choices import release_by_name
    from tpunb.client.reserving.names import slice_name
    from tpunb.clusters.resolve import resolve_target

    if cluster:
        with tpunb.connect(cluster) as connected:
            connected.release(name, force=force)
        click.echo(f"Released {slice_name(name)}.")
    else:
        click.echo(release_by_name(slice_name(name), resolve_target(None).name, force))


@click.command()
@click.argument("name", required=False)
def logs(name: str | None) -> None:
    """Print versions and the logs of your slice NAME, or of all of them, with no secret."""
    from tpunb.client.logs import gather_logs

    click.echo(gather_logs(name))
