"""Runs one notebook cell on a slice or a driver, with the options that both take."""

from __future__ import annotations

import argparse
import getpass
import re
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from tpunb import settings
from tpunb._util.hostsets import host_label, name_hosts, parse_hosts
from tpunb.client.cells import RunningCell
from tpunb.client.notebook.arguments import split_names
from tpunb.client.notebook.current import in_use
from tpunb.client.remote import Remote
from tpunb.client.results import CellResult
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
_MISSING_LIBRARY = re.compile(r"ray(?:\.| import |\[)(data|serve|train|tune)")
_UNDEFINED = re.compile(r"name '(\w+)' is not defined")
_MOST_HOSTS = 1 << 16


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
    show = _choose_shown(getattr(options, "show", None), hosts, len(remote.hosts))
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
            f"Cell In[{shell.displayhook.prompt_count}]",
            first_line,
            profile,
            getattr(options, "resume", False),
            watching,
        )
    in_use.output = cell.collector
    if options.background:

        def pull_outputs() -> None:
            shell.user_ns.update({name: remote.pull(name, hosts) for name in outputs})

        def follow(cell: RunningCell) -> None:
            doing = "Running" if remote.status().state == "ready" else "Queued to run"
            print(f"{doing} in the background. %tpu_wait joins it.", flush=True)
            show_in_background(shell, cell, show or hosts, pull_outputs)

        remote.launch(cell, follow)
        return None
    try:
        with CellView(Destination(shell), show or hosts) as view:
            cell.on_output = view.show
            cell.on_question = lambda question: _ask(question, len(hosts))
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


def usual_show(typed: str | None = None) -> list[int] | None:
    """The hosts that the setting names, on a slice of any size. None is all."""
    typed = typed or in_use.show or settings.shown_hosts()
    return None if typed.strip().lower() == "all" else parse_hosts(typed, _MOST_HOSTS)


def _choose_shown(typed: list[str] | None, hosts: list[int], host_count: int) -> list[int] | None:
    wanted = parse_hosts(" ".join(typed), host_count) if typed else usual_show() or hosts
    if not (shown := [host for host in hosts if host in wanted]) and typed:
        raise TpunbError(
            f"--show names no host that runs the cell, which is on {name_hosts(hosts)}."
        )
    return shown if 0 < len(shown) < len(hosts) else None


def _can_ask(shell: Any) -> bool:
    kernel = getattr(shell, "kernel", None)
    return bool(
        kernel.get_parent("shell")["content"].get("allow_stdin") if kernel else sys.stdin.isatty()
    )


def _ask(question: m.Question, host_count: int) -> str:
    prompt = host_label(question.hosts, host_count) + question.prompt
    try:
        return getpass.getpass(prompt) if question.is_secret else input(prompt)
    except EOFError:
        raise KeyboardInterrupt from None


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
