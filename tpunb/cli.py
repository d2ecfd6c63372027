"""The `tpunb` command."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

import click

import tpunb
from tpunb.errors import TpunbError
from tpunb.tutorials import offer_tutorials


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except TpunbError as error:
            click.echo(f"{type(error).__name__}: {error}", err=True)
            context.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tpunb.__version__)
def main() -> None:
    """A multi-host TPU slice that feels like one machine in a Jupyter notebook."""


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("lab_options", nargs=-1, type=click.UNPROCESSED)
def lab(lab_options: tuple[str, ...]) -> None:
    """Open JupyterLab on the first tutorial. Options go to JupyterLab."""
    first = offer_tutorials(Path.cwd())
    click.echo(f"The tutorials are in {first.parent.absolute()}.")
    as_root = ["--allow-root"] if os.geteuid() == 0 else []
    url = f"--LabApp.default_url=/lab/tree/{first.as_posix()}"
    # The default kernel is whichever `python` comes first.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", url, *as_root, *lab_options])


@main.command()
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


@main.command()
@click.option("--cluster", help="By default TPUNB_CLUSTER or local, and wherever you hold slices.")
def status(cluster: str | None) -> None:
    """Show the slices and who holds them."""
    from tpunb.client import registry
    from tpunb.client.overview import describe_cluster
    from tpunb.clusters.resolve import resolve_target

    chosen = resolve_target(cluster).name
    others = [] if cluster else [record.target for record in registry.all_records()]
    failed = False
    for target in dict.fromkeys([chosen, *others]):
        try:
            with tpunb.connect(target) as connected:
                click.echo(describe_cluster(connected))
        except TpunbError as error:
            click.echo(f"{type(error).__name__}: {error}", err=True)
            failed |= target == chosen
    sys.exit(int(failed))


@main.command()
@click.argument("name")
@click.option("--cluster", help="Needed only if you hold that name on several.")
@click.option("--force", is_flag=True, help="Even if it is another owner's.")
def release(name: str, cluster: str | None, force: bool) -> None:
    """Give back the slice that you hold as NAME."""
    from tpunb.client.names import slice_name
    from tpunb.client.notebook import release_by_name
    from tpunb.clusters.resolve import resolve_target

    if cluster:
        with tpunb.connect(cluster) as connected:
            connected.release(name, force=force)
        click.echo(f"Released {slice_name(name)}.")
    else:
        click.echo(release_by_name(slice_name(name), resolve_target(None).name, force))


_CLUSTER_OPTIONS = [
    click.option("--name", help="The RayCluster's name. By default tpunb."),
    click.option("--namespace", help="By default default."),
    click.option("--max-slices", type=int, help="How many of each shape can be up. By default 1."),
    click.option("--idle-timeout", help="Until unused hosts go. 10m, which is also the least."),
    click.option("--spot", is_flag=True, help="Use Spot VMs."),
    click.option("--flex-start", is_flag=True, help="Use flex-start capacity."),
    click.option("--reservation", help="Use this Compute Engine reservation."),
    click.option("--queue", help="Submit it to this Kueue LocalQueue."),
    click.option("--bucket", help="A Cloud Storage bucket that the pods may write, as gs://NAME."),
    click.option("--service-account", help="The pods' Kubernetes service account."),
    click.option("--image", help="By default Ray's own TPU image."),
    click.option("--ray-version", help="The image's. By default the newest that is tested."),
    click.option("--user", help="Bind the Role to this Kubernetes user."),
]


def _cluster_options(command: Any) -> Any:
    return functools.reduce(lambda inner, option: option(inner), _CLUSTER_OPTIONS[::-1], command)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@main.command()
@click.argument("shapes", nargs=-1, required=True)
@_cluster_options
def manifest(shapes: tuple[str, ...], **options: Any) -> None:
    """Print a RayCluster for these shapes, such as 4x4:v6e, to pipe to kubectl apply -f -."""
    from tpunb.clusters.kuberay.gcloud import setup_commands
    from tpunb.clusters.kuberay.manifest import ClusterOptions, manifest_text
    from tpunb.hardware.parsing import parse_shapes

    parsed, chosen = parse_shapes(shapes), ClusterOptions(**_given(options))
    click.echo(manifest_text(parsed, chosen), nl=False)
    if not sys.stdout.isatty():  # nobody sees its comments
        click.echo("\n".join(setup_commands(parsed, chosen)), err=True)


@main.command()
@click.argument("target", required=False)
@click.option("--cluster", help="The same as TARGET.")
@click.option("--context", help="The kubeconfig's context.")
@click.option("--slice", "shape", help="Also reserve this shape, such as 4x4:v6e, and try it.")
def doctor(target: str | None, cluster: str | None, context: str | None, shape: str | None) -> None:
    """Check the whole path to a cluster, by default TPUNB_CLUSTER or local."""
    from tpunb.doctor.report import examine

    examine(target or cluster, context, shape, click.echo)


@main.command()
@click.argument("shape")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1)
@click.option("--cluster", help="By default TPUNB_CLUSTER or local.")
@click.option("--slices", type=int, default=1)
@click.option("--wait", default="30m", help="For a free slice.")
@click.option("--idle", help="A job that does nothing for this long is ended. By default 60m.")
@click.option("--env", multiple=True, help="NAME[=VALUE]. Whoever can submit jobs can read it.")
@click.option("--pip", multiple=True, help="A package or a requirements file.")
@click.option("--retries", type=click.IntRange(0, 100), default=0, help="After a lost host.")
@click.option("--detach", is_flag=True, help="Print the job's id and return.")
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), help="The executed notebook."
)
@click.option("--rayjob", is_flag=True, help="Print a KubeRay RayJob, with the options below.")
@_cluster_options
def submit(shape: str, file: Path, arguments: tuple[str, ...], **options: Any) -> None:
    """Run a script or a notebook on every host, as a Ray job. A script's arguments follow --."""
    from tpunb.client.batch import Submission
    from tpunb.client.options import check_slice_count, reserve_request
    from tpunb.client.stages import print_long_waits
    from tpunb.clusters.resolve import resolve_target

    cluster, slices, detach, output, rayjob = map(
        options.pop, ("cluster", "slices", "detach", "output", "rayjob")
    )
    check_slice_count(slices)
    reserve = reserve_request(*map(options.pop, ("wait", "idle", "env", "pip")))
    submission = Submission(
        tpunb.parse_shape(shape), slices, file, arguments, reserve, options.pop("retries")
    )
    if rayjob:
        click.echo(submission.as_rayjob(**_given(options)), nl=False)
        return
    if extra := [name for name, value in options.items() if value]:
        raise click.UsageError(f"--{extra[0].replace('_', '-')} goes only with --rayjob.")
    target = resolve_target(cluster)
    target.check()
    job_id = submission.submit(target, print_long_waits())
    if detach:
        click.echo(job_id)
    else:
        _follow_job(cluster, job_id, output)


@main.command()
@click.argument("job_id")
@click.option("--cluster", help="By default TPUNB_CLUSTER or local.")
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), help="The executed notebook."
)
def result(job_id: str, cluster: str | None, output: Path | None) -> None:
    """Follow a submitted job to its end, save its notebook, and exit with its code."""
    _follow_job(cluster, job_id.strip(), output)


def _follow_job(cluster: str | None, job_id: str, output: Path | None) -> None:
    from tpunb.client import batch
    from tpunb.clusters.resolve import resolve_target

    try:
        outcome = batch.follow(
            resolve_target(cluster), job_id, lambda text: click.echo(text, nl=False)
        )
    except KeyboardInterrupt:
        raise TpunbError(
            "The job keeps running, and holds its slice.",
            f"Follow it with: tpunb result {job_id}",
            f"End it with: tpunb release {job_id.removeprefix('tpunb-')}",
        ) from None
    if saved := batch.save_notebook(outcome, output):
        click.echo(f"Saved {saved}.", err=True)
    sys.exit(outcome.exit_code)
