"""The IPython shell on a host. It records a cell's error rather than print it."""

from __future__ import annotations

import builtins
import contextlib
import getpass
import re
import shutil
import subprocess
import sys
from typing import Any, NoReturn

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.error import StdinNotImplementedError

from tpunb.host.kernel.lockstep.interrupts import Interrupts
from tpunb.host.kernel.output.tracebacks import CellCompiler, describe_exception
from tpunb.protocol.host_events import Raised

_HISTORY = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|__\w+__|_exit_code")


class HostShell(ZMQInteractiveShell):
    compile: CellCompiler
    interrupts: Interrupts
    last_traceback: Any = None  # it holds the frames' arrays, so only until the next cell
    debugger: Any = None
    is_in_cell = False
    _error: Raised | None = None

    def __init__(self, **traits: Any) -> None:
        super().__init__(**{**traits, "compiler_class": CellCompiler})

    def attach(self, interrupts: Interrupts) -> None:
        self.interrupts = interrupts
        builtins.input = getpass.getpass = _refuse_input
        sys.breakpointhook = _refuse_input

    def begin_cell(self, label: str, first_line: int) -> None:
        self._error = self.last_traceback = self.debugger = self.last_execution_result = None
        self.is_in_cell = True
        self.compile.label, self.compile.first_line = label, first_line

    def end_cell(self) -> Raised | None:
        getattr(self.history_manager, "outputs", {}).clear()  # IPython 9 keeps every display
        # IPython names each input. Those names would pile up, and slow every later cell.
        for namespace in (self.user_ns, self.user_ns_hidden):
            namespace.pop(f"_i{self.execution_count - 1}", None)
        self.is_in_cell = False
        return self._error

    def variables(self) -> dict[str, Any]:
        """Without IPython's own."""
        hidden = self.user_ns_hidden
        return {
            name: value
            for name, value in list(self.user_ns.items())
            if hidden.get(name, hidden) is not value
            and not (name[0] == "_" and _HISTORY.fullmatch(name))
        }

    async def run_code(self, *arguments: Any, **options: Any) -> Any:
        try:
            self.interrupts.enter_user_code()
            return await super().run_code(*arguments, **options)
        finally:
            self.interrupts.leave_user_code()

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        with self.compile.magic_body(cell):
            return super().run_cell_magic(magic_name, line, cell)

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        error, traceback = (exc_tuple or sys.exc_info())[1:]
        if error is not None:
            with contextlib.suppress(KeyboardInterrupt), self.interrupts:
                self._error = describe_exception(error, traceback, self.compile)
                self.last_traceback = traceback
            if self._error and not self.is_in_cell:  # a widget's callback
                print("{traceback}\n{name}: {message}".format(**vars(self._error)), file=sys.stderr)

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def system(self, cmd: str) -> None:
        """`!command`. IPython's own forks, which JAX warns against, and swallows a Stop."""
        sys.stdout.flush()
        command = self.var_expand(cmd, depth=1)
        shell = shutil.which("bash")
        self.user_ns["_exit_code"] = subprocess.call(command, shell=True, executable=shell)

    def ask_exit(self) -> NoReturn:
        raise RuntimeError("exit() does not end a slice. Use %tpu_restart or %tpu_release.")

    def _tee(self, channel: str) -> Any:
        # IPython 9 would keep a copy of everything that a cell prints.
        return contextlib.nullcontext()


def _refuse_input(*_: Any, **__: Any) -> NoReturn:
    raise StdinNotImplementedError(
        "A slice cell cannot read input: it runs on every host at once. Ask in a plain cell and "
        "send the answer with %tpu_push, or forward a token with --env."
    )
