"""`tpunb lab`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from tpunb.client.notebook.tutorials import offer_tutorials


@click.command(context_settings={"ignore_unknown_options": True})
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
