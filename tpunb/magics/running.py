"""Runs one notebook cell on a slice or a driver, with the options that both take."""

from __future__ import annotations

import argparse
import functools
import re
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from tpunb.client.remote import Remote
from tpunb.client.results import CellResult
from tpunb.errors import CellError
from tpunb.hostsets import parse_hosts
from tpunb.magics import transfers
from tpunb.magics.arguments import split_names
from tpunb.magics.background import show_in_background
from tpunb.magics.cell_view import CellView
from tpunb.magics.outlet import Outlet
from tpunb.protocol import messages as m

_HELP = re.compile(r"\s*(\?{0,2})([\w.]+)(\?{0,2})\s*")
_MISSING_LIBRARY = re.compile(
    r"(?s)^(?:ModuleNotFound|Import)Error.*?ray(?:\.| import |\[)(data|serve|train|tune)"
)
_UNDEFINED = re.compile(r"NameError: name '(\w+)' is not defined")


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
    }
    if options.background:

        def pull_outputs() -> None:
            shell.user_ns.update({name: remote.pull(name, hosts) for name in outputs})

        print("Running in the background. %tpu_wait joins it.", flush=True)
        follow = functools.partial(
            show_in_background, shell, host_count=len(hosts), then=pull_outputs
        )
        remote.start(code, follow=follow, **settings)
        return None
    try:
        with CellView(Outlet(shell), len(hosts)) as view:
            result = remote.run(code, on_output=view.show, profile=profile, **settings)
    except CellError as error:
        for name in set(_UNDEFINED.findall(str(error))) & shell.user_ns.keys():
            hint = f"{name} is defined in the notebook. Send it with: %tpu_push {name}{remote.flag}"
            error.args = (f"{error}\n{hint}",)
        if remote.flag and (lacking := _MISSING_LIBRARY.search(str(error))):
            hint = (
                f'The cluster lacks Ray {lacking[1].capitalize()}. Add "ray[{lacking[1]}]" to its '
                'image. For the emulator: pip install "tpunb[ray]".'
            )
            error.args = (f"{error}\n{hint}",)
        raise
    if outputs:
        transfers.pull(shell, remote, outputs, hosts)
    return result
