"""The commands that make and check clusters."""

from __future__ import annotations

import functools
import sys
from typing import Any

import click

from tpunb.cli.common import report
from tpunb.errors import TpunbError

_CLUSTER_OPTIONS = [
    click.option("--name", help="By default tpunb. A job or a service is named for its file."),
    click.option("--namespace", help="By default default."),
    click.option("--max-slices", type=int, help="How many of each shape can be up. By default 1."),
    click.option("--idle-timeout", help="Until unused hosts go. 10m, which is also the least."),
    click.option("--spot", is_flag=True, help="Use Spot VMs."),
    click.option("--flex-start", is_flag=True, help="Use flex-start capacity."),
    click.option("--reservation", help="Use this Compute Engine reservation."),
    click.option("--queue", help="Submit it to this Kueue LocalQueue."),
    click.option("--bucket", help="A Cloud Storage bucket that the pods may write, as gs://NAME."),
    click.option("--service-account", help="The pods' Kubernetes service account."),
    click.option("--image", help="By default Ray's TPU image, to which GPU hosts add CUDA."),
    click.option("--ray-version", help="The image's. By default the newest that is tested."),
    click.option("--user", help="Bind the Role to this Kubernetes user."),
]


def cluster_options(command: Any) -> Any:
    return functools.reduce(lambda inner, option: option(inner), _CLUSTER_OPTIONS[::-1], command)


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@click.command()
@click.argument("shapes", nargs=-1, required=True)
@cluster_options
def manifest(shapes: tuple[str, ...], **options: Any) -> None:
    """Print a RayCluster for these shapes, such as 4x4:v6e, to pipe to kubectl apply -f -."""
    from tpunb.clusters.kuberay.manifests.cluster import ClusterOptions, manifest_text
    from tpunb.clusters.kuberay.manifests.gcloud import setup_commands
    from tpunb.hardware.parsing import parse_shapes

    parsed, chosen = parse_shapes(shapes), ClusterOptions(**given(options))
    click.echo(manifest_text(parsed, chosen), nl=False)
    if not sys.stdout.isatty():  # nobody sees its comments
        click.echo("\n".join(setup_commands(parsed, chosen)), err=True)


@click.command()
@click.argument("words", metavar="SHAPE FILE:Model [-- ARGUMENT…]", nargs=-1, required=True)
@click.option("--min-slices", type=int, help="The fewest replicas, each a slice. By default 1.")
@click.option("--target-requests", type=int, help="In flight for each replica. By default 16.")
@click.option("--pip", multiple=True, help="A package or a requirements file.")
@click.option("--exclude", multiple=True, help="A pattern to leave out of the file's folder.")
@cluster_options
def service(words: tuple[str, ...], **options: Any) -> None:
    """Print a RayService that serves a model, to pipe to kubectl apply --server-side -f -."""
    from tpunb.client.service.definition import ServiceDefinition

    text = ServiceDefinition.from_words(words, **given(options)).text()
    click.echo(text, nl=False)
    if not sys.stdout.isatty():
        click.echo(text.partition("\n---")[0], err=True)


@click.command()
@click.argument("target", required=False)
@click.option("--cluster", help="The same as TARGET.")
@click.option("--context", help="The kubeconfig's context.")
@click.option("--slice", "shape", help="Also reserve this shape, such as 4x4:v6e, and try it.")
def doctor(target: str | None, cluster: str | None, context: str | None, shape: str | None) -> None:
    """Check the whole path to a cluster, by default TPUNB_CLUSTER or local."""
    from tpunb.doctor.report import examine

    try:
        examine(target or cluster, context, shape, click.echo)
    except TpunbError as error:  # a finding, whatever its kind
        report(error)
        sys.exit(1)


@click.command()
@click.argument("shapes", nargs=-1)
@click.option("--stop", is_flag=True, help="End the emulator and the slices held on it.")
def emulate(shapes: tuple[str, ...], stop: bool) -> None:
    """Start an emulator with just these slices, such as 4x4:v6e. It stays until --stop."""
    from tpunb.client.stages import StageLog
    from tpunb.clusters.emulator import lifecycle
    from tpunb.clusters.emulator.target import start_fixed
    from tpunb.hardware.parsing import parse_shapes

    if stop == bool(shapes):
        raise click.UsageError("Give either shapes, like 4x4:v6e, or --stop.")
    if stop:
        click.echo("Stopped the emulator." if lifecycle.stop() else "No emulator is running.")
        return
    said: set[str] = set()

    def say_once(stages: list[Any]) -> None:
        if stages[-1].name not in said:
            said.add(stages[-1].name)
            click.echo(f"{stages[-1].name}…")

    record = start_fixed(parse_shapes(shapes), StageLog(say_once))
    click.echo(
        f"Emulating {', '.join(record.fixed_shapes or [])} until: tpunb emulate --stop\n"
        f"Notebooks reach it as local. To use it as any other cluster, at {record.url}:\n"
        f"  export RAY_AUTH_TOKEN_PATH={record.token_path}"
    )
