"""What the commands about one held slice share: finding it, `--json`, and the exit codes."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from tpunb import errors, settings
from tpunb.client.notebook.advice import in_commands

if TYPE_CHECKING:
    from tpunb.client.cluster import Cluster
    from tpunb.client.slice import Slice

# Those above 2 are sysexits.h's, timeout's and a shell's.
CODE_FAILED, REFUSED, NO_SLICE, HOST_LOST, TIMED_OUT, STOPPED = 1, 2, 69, 75, 124, 130
_EXIT_CODES: dict[type[BaseException], int] = {
    errors.CellError: CODE_FAILED,
    errors.OutOfStepError: CODE_FAILED,
    errors.ReservationError: NO_SLICE,
    errors.ClusterError: NO_SLICE,
    errors.HostLostError: HOST_LOST,
    KeyboardInterrupt: STOPPED,
}


class Terminal:
    """One command's run. `facts` become its JSON."""

    def __init__(self, name: str | None, cluster: str | None, as_json: bool) -> None:
        self.name, self.target = name or settings.slice_for_commands(), cluster
        self.as_json = as_json
        self.facts: dict[str, Any] = {}
        self.exit_code: int | None = None  # where the error's class does not say
        self.opened = contextlib.ExitStack()

    def say(self, text: str, **facts: Any) -> None:
        self.facts.update(facts)
        if text and not self.as_json:
            click.echo(text)

    def connect(self, target: str | None = None) -> Cluster:
        from tpunb.client.cluster import Cluster
        from tpunb.clusters.resolve import resolve_target

        self.cluster = self.opened.enter_context(Cluster(resolve_target(target or self.target)))
        return self.cluster

    def held(self) -> Slice:
        """The one that is named, or the only one, or the one that `tpunb reserve` named."""
        from tpunb.client.reserving import job, registry
        from tpunb.client.reserving.names import slice_name, terminal_name
        from tpunb.client.slice import Slice

        wanted, target = self.name and slice_name(self.name), self.target and self.connect().name
        records = [r for r in registry.all_records() if r.shape and wanted in (None, r.name)]
        records = [record for record in records if target in (None, record.target)]
        self.last_known = (wanted or terminal_name(), target)
        if len(records) == 1:
            self.last_known = records[0].name, records[0].target
        found = []
        for record in [r for r in records if r.name == terminal_name()] or records:
            try:
                held = self.connect(record.target).attach(record.name)
            except errors.ClusterError as error:  # it may be the one that is meant
                advice = "To use another slice, choose it with --name or TPUNB_SLICE."
                cause = f"Your slice {record.name} on {record.target} cannot be reached."
                raise errors.ClusterError(cause, str(error), advice * bool(records[1:])) from None
            if isinstance(held, Slice):
                found.append((self.cluster, held))
        if found[1:]:
            names = ", ".join(f"{held.name} on {cluster.name}" for cluster, held in found)
            raise errors.TpunbError(
                f"You hold several slices: {names}.", "Choose with --name or TPUNB_SLICE."
            )
        if found:
            self.cluster, held = found[0]
            self.facts["slice"] = held.name
            return held
        gone = job.why_gone(self.cluster._target, records[0]) if len(records) == 1 else None
        raise errors.ReservationError(
            str(gone).splitlines()[0]
            if gone
            else f"You hold no slice{f' named {wanted}' * bool(wanted)}.",
            "Reserve one with: tpunb reserve 4x4:v6e",
        )

    def last_session(self) -> tuple[str, str | None]:
        """When `held` has found none: the name and cluster of the one that is meant."""
        from tpunb.client.saves import records

        name, target = self.last_known
        known = [r for r in records.all_records() if target in (None, r.target)]
        meant = [r for r in known if r.name == name] or ([] if self.name else known)
        return (meant[0].name, meant[0].target) if len(meant) == 1 else (name, target)


def exit_code_of(error: BaseException) -> int:
    return _EXIT_CODES.get(_kind_of(error), REFUSED)


def report(error: BaseException) -> dict[str, str]:
    """Prints it, and returns it as `--json` has it."""
    failure = {"type": _kind_of(error).__name__, "message": in_commands(error) or "Stopped."}
    click.echo("{type}: {message}".format(**failure), err=True)
    return failure


def _kind_of(error: BaseException) -> type[BaseException]:
    """The nearest class that the manual names."""
    public = (errors.__name__, "builtins")
    return next(kind for kind in type(error).__mro__ if kind.__module__ in public)


def on_a_slice(
    work: Callable[..., None], where: str = "wherever you hold it, or TPUNB_CLUSTER"
) -> Callable[..., None]:
    """Gives a command its `Terminal`, and turns what it raises into a message and an exit code."""

    @click.option(
        "--name", "-n", help="The slice. By default TPUNB_SLICE, or the one from `reserve`."
    )
    @click.option("--cluster", help=f"By default {where}.")
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    @functools.wraps(work)
    def command(name: str | None, cluster: str | None, as_json: bool, **options: Any) -> None:
        # Start-up is most of a short command's time.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
        gc.set_threshold(200_000)
        terminal, failure = Terminal(name, cluster, as_json), None
        try:
            with terminal.opened:
                work(terminal, **options)
            code = terminal.exit_code or 0
        except (errors.TpunbError, KeyboardInterrupt) as error:
            code = terminal.exit_code or exit_code_of(error)
            failure = report(error)
        if as_json:
            click.echo(json.dumps({"exit_code": code, "error": failure, **terminal.facts}))
        gc.freeze()  # or Python would walk every module as it exits
        sys.exit(code)

    return command


def on_a_cluster(work: Callable[..., None]) -> Callable[..., None]:
    """As `on_a_slice`, for a command that does not look for a held slice."""
    return on_a_slice(work, "TPUNB_CLUSTER or local")


def cost_options(command: Any) -> Any:
    for flag, meaning in (
        ("--max-time", "Stop, save and release after this long."),
        ("--budget", "Stop, save and release at this many dollars."),
        ("--price", "Dollars for a chip-hour, in place of the estimate."),
    ):
        command = click.option(flag, help=meaning)(command)
    return command
