"""Runs one notebook cell on a slice or a driver, with the options that both take."""

from __future__ import annotations

import argparse
import os
import re
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from tpunb._util.hostsets import parse_hosts
from tpunb.client.cells import RunningCell
from tpunb.client.notebook.arguments import split_names
from tpunb.client.notebook.current import in_use, worded_for
from tpunb.client.remote import Remote
from tpunb.client.reserving.options import background_request
from tpunb.client.results import CellResult
from tpunb.client.showing import ask_user, choose_shown
from tpunb.errors import CellError, TpunbError
from tpunb.magics.commands import transfers
from tpunb.magics.commands.debugging import post_mortem
from tpunb.magics.display.background import show_in_background
from tpunb.magics.display.cell_view import CellView
from tpunb.magics.display.destination import Destination
from tpunb.magics.display.stopping import acknowledging_stop
from tpunb.protocol import messages as m

_HELP = re.compile(r"\s*(\?{0,2})([\w.]+)(\?{0,2})\s*")
# Python gives these only in an exception's message.
_MISSING_LIBRARY = re.compile(r"ray(?:\.| import |\[)(data|serve|train|tune|rllib)")
_UNDEFINED = re.compile(r"name '(\w+)' is not defined")
_NO_MODULE = re.compile(r"No module named '(\w+)'")
_NO_FILE = re.compile(r"No such file or directory: '([^/'][^']*)'")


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
    if code.strip() == "%debug":  # as a cell, it would free the error's frames
        post_mortem(remote, " ".join(getattr(options, "hosts", None) or ()))
        return None
    hosts = parse_hosts(" ".join(getattr(options, "hosts", None) or ["all"]), len(remote.hosts))
    outputs = split_names(options.output)
    show = choose_shown(" ".join(getattr(options, "show", None) or ()), hosts, len(remote.hosts))
    then, keep = getattr(options, "then", None), getattr(options, "keep", [])
    if (then or keep) and not options.background:
        raise TpunbError(
            f"--{'then' if then else 'keep'} is for a cell that nobody waits for.",
            "Add --background.",
        )
    if then and outputs:
        raise TpunbError("With --then, the slice is gone before -o could pull from it.")
    background = background_request(then, keep) if options.background else None
    if options.input:
        transfers.push(shell, remote, options.input)
    watching = m.Watching(
        show=show,
        can_answer=not options.background and _can_ask(shell),
        xmode=shell.InteractiveTB.mode,
    )
    with acknowledging_stop(shell):  # synced folders are shipped first
        cell = remote.prepare(
            code,
            hosts if len(hosts) < len(remote.hosts) else None,
            options.timeout and " ".join(options.timeout),
            label=f"Cell In[{shell.displayhook.prompt_count}]",
            first_line=first_line,
            profile=profile,
            resume=getattr(options, "resume", False),
            watching=watching,
            background=background,
        )
    in_use.output = cell.collector
    if options.background:

        def pull_outputs() -> None:
            shell.user_ns.update({name: remote.pull(name, hosts) for name in outputs})

        def follow(cell: RunningCell) -> None:
            doing = "Running" if remote.status().state == "ready" else "Queued to run"
            print(worded_for(remote, f"{doing} in the background. %tpu_wait joins it."), flush=True)
            show_in_background(shell, cell, show or hosts, remote, pull_outputs)

        remote.launch(cell, follow)
        return None
    try:
        with CellView(Destination(shell), show or hosts, remote) as view:
            cell.on_output = view.show
            cell.on_question = lambda question: ask_user(question, len(hosts))
            result = remote.finish(cell)
    except TpunbError as error:
        error.remote = remote
        if isinstance(error, CellError) and error.result:
            hints = dict.fromkeys(_hint(shell, remote, one) for one in error.result.errors)
            error.args = ("\n".join([str(error), *filter(None, hints)]),)
        raise
    if outputs:
        transfers.pull(shell, remote, outputs, hosts)
    return result


def _can_ask(shell: Any) -> bool:
    kernel = getattr(shell, "kernel", None)
    return bool(
        kernel.get_parent("shell")["content"].get("allow_stdin") if kernel else sys.stdin.isatty()
    )


def _hint(shell: InteractiveShell, remote: Remote, error: m.Raised) -> str | None:
    undefined = _UNDEFINED.match(error.message)
    if error.name == "NameError" and undefined and (name := undefined[1]) in shell.user_ns:
        return f"{name} is defined in the notebook. Send it with: %tpu_push {name}{remote.flag}"
    if module := _NO_MODULE.match(error.message):
        for path in filter(os.path.exists, (f"{module[1]}.py", module[1])):
            return f"{path} is beside the notebook. Send it, and its edits, with: %tpu_sync"
    if (file := _NO_FILE.search(error.message)) and os.path.exists(file[1]):
        return f"{file[1]} is beside the notebook. %tpu_sync sends code, and %tpu_upload data."
    lacking = remote.flag and _MISSING_LIBRARY.search(f"{error.traceback}\n{error.message}")
    if error.name in ("ModuleNotFoundError", "ImportError") and lacking:
        extra = "rllib" if lacking[1] == "rllib" else "ray"
        return (
            f'The cluster lacks Ray {lacking[1].capitalize()}. Add "ray[{lacking[1]}]" to its '
            f'image. For the emulator: pip install "tpunb[{extra}]".'
        )
    return None
