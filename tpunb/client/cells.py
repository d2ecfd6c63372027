"""Follows one cell from the caller's thread: its output, Stop, and how it ended."""

from __future__ import annotations

import time
from collections.abc import Callable

from tpunb.client.connection import Call, Connection
from tpunb.client.results import CellResult, Collector
from tpunb.errors import CellError, stopped
from tpunb.hostsets import name_hosts
from tpunb.protocol import messages as m
from tpunb.protocol.reports import describe_errors
from tpunb.units import format_duration

OnOutput = Callable[[list[m.Piece]], None]

_DRIVER_SILENCE_S = 7  # it answers a Stop within 5 s


def follow_cell(
    connection: Connection, request: m.Run, on_output: OnOutput | None
) -> tuple[m.Finished, CellResult]:
    call, collector = Call(request), Collector()
    sent = stop_is_due = False
    give_up_at = float("inf")
    while True:
        try:
            if not sent:
                connection.send(call)
                sent = True
            if stop_is_due:
                connection.send(Call(m.Interrupt(request=call.id)))
                stop_is_due = False
            for event in call.events():
                if isinstance(event, m.Output):
                    collector.add(event.pieces)
                    if on_output:
                        on_output(event.pieces)
                elif event is None and time.monotonic() > give_up_at and not call.is_settled:
                    break
            break
        except KeyboardInterrupt:
            stop_is_due = True
            give_up_at = min(give_up_at, time.monotonic() + _DRIVER_SILENCE_S)
    if not call.is_settled:
        raise stopped("Stop has not reached the slice, whose driver does not answer.")
    finished = call.reply()
    assert isinstance(finished, m.Finished)
    if give_up_at < float("inf") and finished.stopped_by is None:
        finished.stopped_by = "interrupt"  # it ended first, but Run All must still stop
    return finished, collector.result(finished)


def raise_for_outcome(request: m.Run, finished: m.Finished, result: CellResult) -> None:
    if finished.stopped_by == "interrupt":
        raise stopped(_describe_stop("Stopped", finished))
    if finished.stopped_by == "timeout":
        limit = format_duration(request.timeout_s or 0)
        error = CellError(_describe_stop(f"Timed out after {limit}. Stopped", finished))
    elif finished.errors:
        error = CellError(_describe_failure(finished))
    else:
        return
    error.result = result
    raise error


def _describe_failure(finished: m.Finished) -> str:
    text = describe_errors(finished.errors)
    failed = {host for error in finished.errors for host in error.hosts}
    if others := set(finished.hosts) - failed:
        text += f"\nThe cell ran to its end on {name_hosts(others)}."
    return text


def _describe_stop(verb: str, finished: m.Finished) -> str:
    if not finished.hosts:
        return f"{verb} before the cell began."
    ended = set(finished.hosts) - set(finished.still_running)
    lines = [f"{verb} on {name_hosts(ended) if ended else 'no host'}."]
    if finished.still_running:
        lines.append(
            f"  Still running after 5 s: {name_hosts(finished.still_running)}. "
            "Wait, or get fresh kernels with %tpu_restart --clear."
        )
    interrupts = ("KeyboardInterrupt", "CancelledError")
    if errors := [error for error in finished.errors if error.name not in interrupts]:
        lines.append(describe_errors(errors))
    return "\n".join(lines)
