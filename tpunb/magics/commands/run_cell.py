"""Runs one notebook cell on a slice or a driver, with the options that both take."""

from __future__ import annotations

import argparse
import re
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from tpunb._util.hostsets import parse_hosts
from tpunb.client.cells import RunningCell
from tpunb.client.notebook.arguments import split_names
from tpunb.client.remote import Remote
from tpunb.client.results import CellResult
from tpunb.errors import CellError
from tpunb.magics.commands import transfers
from tpunb.magics.display.background import show_in_background
from tpunb.magics.display.cell_view import CellView
from tpunb.magics.display.destination import Destination
from tpunb.protocol import messages as m

_HELP = re.compile(r"\s*(\?{0,2})([\w.]+)(\?{0,2})\s*")
# Python gives these only in an exception's message.
_MISSING_LIBRARY = re.compile(r"ray(?:\.| import |\[)(data|serve|train|tune)")
_UNDEFINED = re.compile(r"name '(\w+)' is not defined")


def run_cell(
    shell: InteractiveShell,
    remote: Remote,
    code: str,
    options: argparse.Namespace,
    first_line: int,
    profile: str | None = None,
) -> CellResult | None:
    if (asked := _HELP.fullmatch(code)) and (marks := asked[1] or asked[3]):
        # Not as a cell, which would wait for a busy slice.
        text = remote.ask(m.Inspect(code=asked[2], cursor=len(asked[2]), detail=len(marks) - 1))
        print(text or f"Object `{asked[2]}` not found on the slice.")
        return None
    hosts = parse_hosts(" ".join(getattr(options, "hosts", None) or ["all"]), len(remote.hosts))
    outputs = split_names(options.output)
    if options.input:
        transfers.push(shell, remote, options.input)
    settings: dict[str, Any] = {
        "hosts": hosts if len(hosts) < len(remote.hosts) else None,
        "timeout": options.timeout and " ".join(options.timeout),
        "label": f"Cell In[{shell.displayhook.prompt_count}]",
        "first_line": first_line,
        "resume": getattr(options, "resume", False),
    }
    if options.background:

        def pull_outputs() -> None:
            shell.user_ns.update({name: remote.pull(name, hosts) for name in outputs})

        def follow(cell: RunningCell) -> None:
            doing = "Running" if remote.status().state == "ready" else "Queued to run"
            print(f"{doing} in the background. %tpu_wait joins it.", flush=True)
            show_in_background(shell, cell, len(hosts), pull_outputs)

        remote.start(code, follow=follow, **settings)
        return None
    try:
        with CellView(Destination(shell), len(hosts)) as view:
            result = remote.run(code, on_output=view.show, profile=profile, **settings)
    except CellError as error:
        raised = [host.error for host in error.result.hosts.values()] if error.result else []
        hints = dict.fromkeys(_hint(shell, remote, one) for one in raised if one)
        error.args = ("\n".join([str(error), *filter(None, hints)]),)
        raise
    if outputs:
        transfers.pull(shell, remote, outputs, hosts)
    return result


def _hint(shell: InteractiveShell, remote: Remote, error: m.Raised) -> str | None:
    undefined = _UNDEFINED.match(error.message)
    if error.name == "NameError" and undefined and (name := undefined[1]) in shell.user_ns:
        return f"{name} is defined in the notebook. Send it with: %tpu_push {name}{remote.flag}"
    lacking = remote.flag and _MISSING_LIBRARY.search(f"{error.traceback}\n{error.message}")
    if error.name in ("ModuleNotFoundError", "ImportError") and lacking:
        return (
            f'The cluster lacks Ray {lacking[1].capitalize()}. Add "ray[{lacking[1]}]" to its '
            'image. For the emulator: pip install "tpunb[ray]".'
        )
    return None
