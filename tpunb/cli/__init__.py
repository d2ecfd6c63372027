"""The `tpunb` command."""

from __future__ import annotations

from typing import Any

import click

import tpunb
from tpunb._util.units import join_durations
from tpunb.cli import batch, clusters, holding, lab, moving, running, slices, watching
from tpunb.cli.common import exit_code_of, report
from tpunb.errors import TpunbError


class _Commands(click.Group):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(context, join_durations(args))

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except TpunbError as error:
            report(error)
            context.exit(exit_code_of(error))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tpunb.__version__)
def main() -> None:
    """A multi-host TPU slice that feels like one machine in a Jupyter notebook."""


for command in (
    *(lab.lab, slices.status, slices.release, slices.logs),
    *(clusters.emulate, clusters.manifest, clusters.service, clusters.doctor),
    *(batch.submit, batch.result),
    *(
        holding.reserve,
        holding.restart,
        holding.save,
        holding.load,
        holding.hibernate,
        holding.rescue,
        holding.saves,
        holding.resize,
    ),
    *(running.run, running.wait, running.stop, running.stacks, running.check, running.shell),
    *(moving.sync, moving.push, moving.pull, moving.copy, moving.fetch, moving.upload, moving.pip),
    *(watching.top, watching.runs),
):
    main.add_command(command)
