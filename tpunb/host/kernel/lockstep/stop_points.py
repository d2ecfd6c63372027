"""Raises KeyboardInterrupt where running code can safely stop: between iterations or statements.

Nothing is rewritten. The frames on the stack are traced, only from the moment that a stop is due.
It raises on the instruction after a loop's backward jump: the jump itself lies outside the
user's `try` in Python 3.12, and a one-line loop has no line event in 3.13.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from tpunb.host.kernel.diagnostics.code_origin import STANDARD_LIBRARY, library_of
from tpunb.host.kernel.lockstep.loops import Loop, loops_around

# Their loops run over a step's leaves or layers, so stopping in one would leave it half done.
_FRAMEWORKS = {
    *("jax", "jaxlib", "optax", "flax", "equinox", "orbax", "haiku", "chex", "numpy", "tqdm"),
    *("tpunb", "IPython", "ipykernel", "tornado", "traitlets", "decorator", STANDARD_LIBRARY),
}
_ENDS_STATEMENT = ("STORE_", "POP_TOP", "POP_JUMP", "DELETE_")
_SHOWN_COUNTERS = 2


@dataclass
class StopPoint:
    filename: str
    line: int
    counters: dict[str, int] = field(default_factory=dict)
    in_loop: bool = False


class StopPoints:
    def __init__(self, on_stop: Callable[[StopPoint], None]) -> None:
        self._on_stop = on_stop
        self._traced: set[FrameType] = set()
        self._earlier_trace: Any = None
        self.armed = False

    def stop_after_iteration(self, frame: FrameType) -> None:
        """When a loop around `frame` next goes round. With no loop, after the statement."""
        around = {user: loops_around(user.f_code, user.f_lasti) for user in _user_frames(frame)}
        for comprehension in (False, True):
            innermost = {
                user: loop
                for user, loops in around.items()
                for loop in reversed(loops)
                if loop.is_comprehension == comprehension
            }
            if innermost:
                self._trace({f: self._loop_tracer(f, loop) for f, loop in innermost.items()})
                return
        self.stop_after_statement(frame)

    def stop_after_statement(self, frame: FrameType) -> None:
        self._trace({user: self._statement_tracer() for user in _user_frames(frame)})

    def disarm(self) -> None:
        if self.armed:
            self.armed = False
            sys.settrace(self._earlier_trace)
            while self._traced:
                frame = self._traced.pop()
                frame.f_trace, frame.f_trace_opcodes = None, False

    def _trace(self, tracers: dict[FrameType, Any]) -> None:
        if not self.armed:
            self.armed, self._earlier_trace = True, sys.gettrace()
        for frame, tracer in tracers.items():
            self._traced.add(frame)
            frame.f_trace, frame.f_trace_opcodes = tracer, True
        sys.settrace(lambda *_: None)  # new calls stay untraced

    def _loop_tracer(self, launching: FrameType, innermost: Loop) -> Any:
        previous, line = launching.f_lasti, launching.f_lineno

        def trace(frame: FrameType, event: str, _: object) -> Any:
            nonlocal previous
            if event == "opcode":
                if frame.f_lasti <= innermost.start < previous:
                    counters = _counters(frame)
                    self._stop(StopPoint(frame.f_code.co_filename, line, counters, in_loop=True))
                previous = frame.f_lasti
            return trace

        return trace

    def _statement_tracer(self) -> Any:
        # A line event can fall between a call and the storing of its result.
        has_ended = False

        def trace(frame: FrameType, event: str, _: object) -> Any:
            nonlocal has_ended
            if event == "opcode":
                name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
                if has_ended and not name.startswith(("STORE_", "UNPACK_", "EXTENDED_", "JUMP_")):
                    self._stop(StopPoint(frame.f_code.co_filename, frame.f_lineno or 0))
                has_ended |= name.startswith(_ENDS_STATEMENT)
            return trace

        return trace

    def _stop(self, point: StopPoint) -> None:
        self.disarm()
        self._on_stop(point)
        raise KeyboardInterrupt


def _user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        filename = frame.f_code.co_filename
        if library_of(filename) not in _FRAMEWORKS and frame.f_code.co_name != "<lambda>":
            yield frame
        frame = frame.f_back


def _counters(frame: FrameType) -> dict[str, int]:
    stored = [
        name for loop in loops_around(frame.f_code, frame.f_lasti)[:1] for name in loop.stored
    ]
    scope = {**frame.f_globals, **frame.f_locals}
    whole = [(name, scope[name]) for name in stored if type(scope.get(name)) is int]
    named = [pair for pair in whole if pair[0] != "_"]  # often an inner loop's, on some hosts only
    return dict((named or whole)[:_SHOWN_COUNTERS])
