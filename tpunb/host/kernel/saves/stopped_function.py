"""The variables of a function whose loop was stopped, which would otherwise go with its frames."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType
from typing import TYPE_CHECKING, Any

import jax

from tpunb.errors import SaveError
from tpunb.host.kernel.lockstep.loops import has_begun_a_loop
from tpunb.host.kernel.lockstep.stop_points import is_users
from tpunb.host.kernel.shell import HostShell
from tpunb.host.kernel.snapshot.lost_parts import holds_array
from tpunb.protocol import save_calls as calls
from tpunb.protocol.host_events import StoppedIn

if TYPE_CHECKING:
    from tpunb.host.kernel.saves.capture import Capture


class StoppedFunction:
    def __init__(self, shell: HostShell) -> None:
        self._shell = shell
        self.waiting: Capture | None = None  # off the chips
        self._live: dict[str, Any] = {}  # until the next cell, or for as long as there is no copy

    def find(self, call: calls.FindStopped) -> StoppedIn | None:
        function, variables = self._in_frames()
        if not variables:
            return None
        return StoppedIn(function, list(variables), holds_array(variables, most_parts=100))

    def variables(self) -> dict[str, Any]:
        """Of the function that the cell is in, or ended in."""
        return self._in_frames()[1]

    def take_over(self) -> dict[str, Any]:
        self.waiting = None
        self._live = self.variables()
        return self._live

    def before_cell(self) -> None:
        if self.waiting:
            self._live = {}

    def rescue(self, call: calls.RescueLive) -> None:
        self._shell.user_ns.update({n: self._live[n] for n in call.names if n in self._live})

    def forget(self, call: calls.ForgetStopped) -> None:
        if call.names is None:
            self.waiting = None
            self._live = {}
            return
        self._live = {name: value for name, value in self._live.items() if name not in call.names}
        if self.waiting:
            self.waiting.forget(call.names)

    def need_waiting(self) -> Capture:
        if not self.waiting:
            raise SaveError("The stopped function's variables are no longer on this host.")
        return self.waiting

    def describe_numbers(self, call: calls.DescribeNumbers) -> dict[str, str]:
        values = {name: self._shell.user_ns.get(name) for name in call.names}
        return {name: repr(v) for name, v in values.items() if type(v) in (bool, int, float)}

    def _in_frames(self) -> tuple[str, dict[str, Any]]:
        """The innermost function's keep their names. Those around it get a prefix if need be."""
        frames = self._function_frames()
        top_level = {id(value) for value in self._shell.variables().values() if _is_object(value)}
        found: dict[str, Any] = {}
        for frame in reversed(frames):
            for name, value in dict(frame.f_locals).items():
                if not name.isidentifier() or name == "__class__" or id(value) in top_level:
                    continue
                if found.setdefault(name, value) is not value:
                    found.setdefault(f"{frame.f_code.co_name}_{name}", value)
        return frames[-1].f_code.co_name if frames else "", found

    def _function_frames(self) -> list[FrameType]:
        """Outermost first, down to the last that has begun a loop."""
        frames, count = [], 0
        for frame, offset in self._stack():
            if not is_users(frame) or frame.f_code.co_name.startswith("<"):
                continue
            if any(isinstance(value, jax.core.Tracer) for value in list(frame.f_locals.values())):
                break  # this call and those within it only build a program
            frames.append(frame)
            if has_begun_a_loop(frame.f_code, offset):
                count = len(frames)
        return frames[:count]

    def _stack(self) -> list[tuple[FrameType, int]]:
        if self._shell.is_in_cell and not self._shell.last_traceback:
            innermost = sys._current_frames()[threading.main_thread().ident or 0]
            return [(frame, frame.f_lasti) for frame, _ in traceback.walk_stack(innermost)][::-1]
        stack, entry = [], self._shell.last_traceback
        while entry:
            stack.append((entry.tb_frame, entry.tb_lasti))
            entry = entry.tb_next
        return stack


def _is_object(value: Any) -> bool:
    """Equal numbers and texts can be one object by chance."""
    return not isinstance(value, int | float | str | bytes | None) and not (
        type(value) is tuple and not value
    )
