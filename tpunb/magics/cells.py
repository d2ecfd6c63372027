"""The magics that run cells, join them and look into them."""

from __future__ import annotations

import re

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from tpunb.client.current import current
from tpunb.errors import TpunbError
from tpunb.magics.arguments import LineParser
from tpunb.magics.remotes import join, remote_for

_OPTIONS = "[--timeout 10m] [--background] [-i NAME] [-o NAME]"


def cell_parser(magic: str, own_options: str) -> LineParser:
    parser = LineParser(magic, f"{own_options} {_OPTIONS}")
    parser.add_argument("--timeout", nargs="+")
    parser.add_argument("--background", action="store_true")
    parser.add_argument("-i", "--input", nargs="+", action="extend", default=[])
    parser.add_argument("-o", "--output", nargs="+", action="extend", default=[])
    return parser


_RUN = cell_parser("%%tpu", "[--hosts 0,2-3]")
_RUN.add_argument("--hosts", nargs="+")
_RUN.add_argument("--auto", action="store_true")  # the line was added by %tpu_auto
_LEADING_OPTIONS = re.compile(r"(?:\s*(?:--background|(?:--[A-Za-z]+|-[io])(?:=|\s+)\S+))*")

_WAIT = LineParser("%tpu_wait", "[--driver]", driver=True)
_STACKS = LineParser("%tpu_stacks", "[--driver]", driver=True)
_DEBUG = LineParser("%tpu_debug", "[HOST] [--driver]", driver=True)
_DEBUG.add_argument("host", nargs="?")
_DEBUG.add_argument("--host", dest="named_host")


@magics_class
class CellMagics(Magics):
    shell: InteractiveShell

    @cell_magic("tpu")  # type: ignore[arg-type]
    def tpu_cell(self, line: str, cell: str) -> None:
        """%%tpu [--hosts 0,2-3] [--timeout 10m] [--background] [-i NAME] [-o NAME]

        Run the cell on every host of the slice. -i pushes a variable first, and -o pulls one after.
        """
        from tpunb.magics.running import run_cell

        options = _RUN.parse(line)
        run_cell(self.shell, join(self.shell, current()), cell, options, 1 if options.auto else 2)

    @no_var_expand  # braces and dollars in the statement belong to the hosts
    @line_magic("tpu")  # type: ignore[arg-type]
    def tpu_line(self, line: str) -> None:
        """%tpu [OPTIONS] STATEMENT

        Run one statement on every host of the slice. It takes the options of %%tpu.
        """
        from tpunb.magics.running import run_cell

        leading = _LEADING_OPTIONS.match(line)
        assert leading is not None
        if not (statement := line[leading.end() :].strip()):
            _RUN.error("%tpu needs a statement; for a whole cell, write %%tpu")
        run_cell(self.shell, join(self.shell, current()), statement, _RUN.parse(leading[0]), 1)

    @line_magic
    def tpu_wait(self, line: str) -> None:
        """%tpu_wait

        Join the cell that is running on the slice. Stop here stops it.
        """
        from tpunb.magics.background import wait_for_cell

        wait_for_cell(self.shell, remote_for(self.shell, _WAIT.parse(line).driver))

    @line_magic
    def tpu_stacks(self, line: str) -> None:
        """%tpu_stacks

        Show where each host is now, even if it hangs.
        """
        from tpunb.protocol.reports import describe_stacks

        print(describe_stacks(remote_for(self.shell, _STACKS.parse(line).driver).stacks()))

    @line_magic
    def tpu_debug(self, line: str) -> None:
        """%tpu_debug [HOST]

        Open pdb on the last cell's error, by default on the first host that raised.
        """
        from IPython.core.error import StdinNotImplementedError

        from tpunb.hostsets import parse_hosts
        from tpunb.protocol.messages import Debug

        options = _DEBUG.parse(line)
        remote = remote_for(self.shell, options.driver)
        typed = options.host or options.named_host
        [host, *others] = parse_hosts(
            typed or remote.status().raised_on[:1] or 0, len(remote.hosts)
        )
        if others:
            _DEBUG.error("it looks at one host")
        command = None
        try:
            while (printed := remote.ask(Debug(host=host, command=command))) is not None:
                print(printed, end="")
                command = input(f"(host {host}) ")
        except (KeyboardInterrupt, EOFError):
            pass
        except StdinNotImplementedError:
            raise TpunbError("%tpu_debug needs a front end that can ask for input.") from None
