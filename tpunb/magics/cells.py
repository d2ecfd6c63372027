"""`%%tpu` and `%tpu`."""

from __future__ import annotations

import argparse
import re

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from tpunb.client.current import current
from tpunb.magics.arguments import LineParser

_RUN = LineParser("%%tpu", "[--hosts 0,2-3] [--timeout 10m]")
_RUN.add_argument("--hosts", nargs="+")
_RUN.add_argument("--timeout", nargs="+")
_LEADING_OPTIONS = re.compile(r"(?:\s*--[A-Za-z]+(?:=|\s+)\S+)*")


@magics_class
class CellMagics(Magics):
    shell: InteractiveShell

    @cell_magic("tpu")  # type: ignore[arg-type]
    def tpu_cell(self, line: str, cell: str) -> None:
        """%%tpu [--hosts 0,2-3] [--timeout 10m]

        Run the cell on every host of the slice.
        """
        self._run(cell, _RUN.parse(line), first_line=2)

    @no_var_expand  # braces and dollars in the statement belong to the hosts
    @line_magic("tpu")  # type: ignore[arg-type]
    def tpu_line(self, line: str) -> None:
        """%tpu [--hosts 0,2-3] [--timeout 10m] STATEMENT

        Run one statement on every host of the slice.
        """
        leading = _LEADING_OPTIONS.match(line)
        assert leading is not None
        if not (statement := line[leading.end() :].strip()):
            _RUN.error("%tpu needs a statement; for a whole cell, write %%tpu")
        self._run(statement, _RUN.parse(leading[0]), first_line=1)

    @line_magic
    def tpu_wait(self, line: str) -> None:
        """%tpu_wait

        Join the cell that is running on the slice. Stop here stops it.
        """
        from tpunb.magics.background import wait_for_cell

        LineParser("%tpu_wait").parse(line)
        wait_for_cell(self.shell, current())

    @line_magic
    def tpu_stacks(self, line: str) -> None:
        """%tpu_stacks

        Show where each host is now, even if it hangs.
        """
        from tpunb.protocol.reports import describe_stacks

        LineParser("%tpu_stacks").parse(line)
        print(describe_stacks(current().stacks()))

    def _run(self, code: str, options: argparse.Namespace, first_line: int) -> None:
        from tpunb.hostsets import parse_hosts
        from tpunb.magics.cell_view import CellView
        from tpunb.magics.outlet import Outlet

        held = current()
        hosts = parse_hosts(" ".join(options.hosts or ["all"]), len(held.hosts))
        with CellView(Outlet(self.shell), len(hosts)) as view:
            held.run(
                code,
                hosts=hosts,
                timeout=options.timeout and " ".join(options.timeout),
                on_output=view.show,
                label=f"Cell In[{self.shell.displayhook.prompt_count}]",
                first_line=first_line,
            )
