"""The commands for batch jobs."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

import tpunb
from tpunb._util.units import plural
from tpunb.cli.clusters import cluster_options, given
from tpunb.cli.common import cost_options
from tpunb.errors import TpunbError


def _file_options(command: Any) -> Any:
    to = click.option(
        "--to",
        default=".",
        type=click.Path(file_okay=False, path_type=Path),
        help="For fetched files.",
    )
    overwrite = click.option("--overwrite", is_flag=True, help="Replace files there that differ.")
    return to(overwrite(command))


@click.command()
@click.argument("shape")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1)
@click.option("--cluster", help="By default TPUNB_CLUSTER or local.")
@click.option("--slices", type=int, default=1)
@click.option("--wait", default="30m", help="For a free slice.")
@click.option("--idle", help="A job that does nothing for this long is ended. By default 60m.")
@click.option("--env", multiple=True, help="NAME[=VALUE]. Whoever can submit jobs can read it.")
@click.option("--pip", multiple=True, help="A package or a requirements file.")
@click.option("--guard", help="agree, the default, or detect for very short steps.")
@click.option("--retries", type=click.IntRange(0, 100), default=0, help="After a lost host.")
@click.option("--store", help="Where to save. By default the cluster's store.")
@click.option("--autosave", help="How often to save. By default 10m, with --retries or --store.")
@cost_options
@click.option("--exclude", multiple=True, help="A pattern to leave out of the script's folder.")
@click.option("--fetch", multiple=True, help="A file, folder or glob to bring back from the hosts.")
@_file_options
@click.option("--detach", is_flag=True, help="Print the job's id and return.")
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), help="The executed notebook."
)
@click.option("--rayjob", is_flag=True, help="Print a KubeRay RayJob, with the options below.")
@cluster_options
def submit(shape: str, file: Path, arguments: tuple[str, ...], **options: Any) -> None:
    """Run a script or a notebook on every host, as a Ray job. A script's arguments follow --."""
    from tpunb.client.batch.submission import Submission
    from tpunb.client.reserving.options import check_slice_count, keep_request, reserve_request
    from tpunb.client.reserving.pricing import terms_for
    from tpunb.client.stages import print_long_waits
    from tpunb.clusters.resolve import resolve_target

    cluster, slices, detach, output, rayjob = map(
        options.pop, ("cluster", "slices", "detach", "output", "rayjob")
    )
    fetch, exclude, to, overwrite = map(options.pop, ("fetch", "exclude", "to", "overwrite"))
    if fetch and rayjob:
        raise click.UsageError(
            "A RayJob's cluster goes with it, so nothing can be fetched. Write to a bucket."
        )
    check_slice_count(slices)
    reserve = reserve_request(*map(options.pop, ("wait", "idle", "env", "pip", "guard")))
    retries, store, autosave = map(options.pop, ("retries", "store", "autosave"))
    target = None if rayjob else resolve_target(cluster)
    keep = keep_request(target, store, autosave)
    wanted, limits = tpunb.parse_shape(shape), map(options.pop, ("price", "budget", "max_time"))
    capacity: Any = (
        "Spot" if options["spot"] else "flex-start" if options["flex_start"] else "on demand"
    )
    reserve.terms = terms_for(
        target, wanted, *limits, capacity="reserved" if options["reservation"] else capacity
    )  # type: ignore[misc]
    submission = Submission(
        wanted,
        slices,
        file,
        arguments,
        reserve,
        retries,
        lambda text: click.echo(f"tpunb: {text}", err=True),
        keep,
        fetch,
        exclude,
    )
    if not target:
        click.echo(submission.as_rayjob(**given(options)), nl=False)
        return
    if extra := [name for name, value in options.items() if value]:
        raise click.UsageError(f"--{extra[0].replace('_', '-')} goes only with --rayjob.")
    target.check()
    job_id = submission.submit(target, print_long_waits())
    if detach:
        click.echo(job_id)
    else:
        _follow_job(cluster, job_id, output, to, overwrite)


@click.command()
@click.argument("job_id")
@click.option("--cluster", help="By default TPUNB_CLUSTER or local.")
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), help="The executed notebook."
)
@_file_options
def result(
    job_id: str, cluster: str | None, output: Path | None, to: Path, overwrite: bool
) -> None:
    """Follow a submitted job to its end, save its notebook and files, and exit with its code."""
    _follow_job(cluster, job_id.strip(), output, to, overwrite)


def _follow_job(
    cluster: str | None, job_id: str, output: Path | None, to: Path, overwrite: bool
) -> None:
    from tpunb.client.batch import submission
    from tpunb.clusters.resolve import resolve_target

    try:
        outcome = submission.follow(
            resolve_target(cluster), job_id, lambda text: click.echo(text, nl=False)
        )
    except KeyboardInterrupt:
        raise TpunbError(
            "The job keeps running, and holds its slice.",
            f"Follow it with: tpunb result {job_id}",
            f"End it with: tpunb release {job_id.removeprefix('tpunb-')}",
        ) from None
    if saved := submission.save_notebook(outcome, output):
        click.echo(f"Saved {saved}.", err=True)
    if outcome.files:
        try:
            files = submission.fetch_files(resolve_target(cluster), outcome.files, to, overwrite)
        except TpunbError as error:
            raise TpunbError(
                str(error), f"The head keeps the files for: tpunb result {job_id}"
            ) from None
        said = f"Fetched {plural(len(files), 'file')} into {to}."
        click.echo(said if files else "Its files were fetched already, or have expired.", err=True)
    sys.exit(outcome.exit_code)
