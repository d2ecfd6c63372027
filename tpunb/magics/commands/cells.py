"""The magics that run cells, join them and look into them."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from tpunb.client.notebook.arguments import LineParser
from tpunb.client.notebook.current import current
from tpunb.client.notebook.lines import RUN, split_statement
from tpunb.errors import TpunbError
from tpunb.magics.remotes import join, remote_for

_WAIT = LineParser("%tpu_wait", "[--driver]", driver=True)
_STACKS = LineParser("%tpu_stacks", "[--driver]", driver=True)
_CHECK = LineParser("%tpu_check", "NAME…")
_CHECK.add_argument("names", nargs="+")
_DEBUG = LineParser("%tpu_debug", "[HOST] [--driver]", driver=True)
_DEBUG.add_argument("host", nargs="?")
_DEBUG.add_argument("--host", dest="named_host")


@magics_class
class CellMagics(Magics):
    shell: InteractiveShell

    @cell_magic("tpu")  # type: ignore[arg-type]
    def tpu_cell(self, line: str, cell: str) -> None:
        """%%tpu [--hosts 0,2-3] [--timeout 10m] [--background] [--resume] [-i NAME] [-o NAME]

        Run the cell on every host of the slice, each in its own lasting namespace. Output that is
        the same on all hosts appears once.

        --hosts 0,2-3      Only these hosts, numbered by jax.process_index().
        --timeout 10m      Stop the cell after this long, and fail it.
        --background       Free the notebook. Output keeps arriving, and %tpu_wait joins the cell.
        --resume           After a lost host, load the newest save and run the cell again.
        -i, --input NAME   Push these variables before the cell.
        -o, --output NAME  Pull these variables after it.

        Example:
            %%tpu -o count
            import jax
            count = jax.device_count()
        """
        from tpunb.magics.commands.run_cell import run_cell

        options = RUN.parse(line)
        run_cell(self.shell, join(self.shell, current()), cell, options, 1 if options.auto else 2)

    @no_var_expand  # braces and dollars in the statement belong to the hosts
    @line_magic("tpu")  # type: ignore[arg-type]
    def tpu_line(self, line: str) -> None:
        """%tpu [OPTIONS] STATEMENT

        Run one statement on every host of the slice. Options go first, and a value is one word.

        --hosts 0,2-3      Only these hosts, numbered by jax.process_index().
        --timeout 10m      Stop the statement after this long, and fail it.
        --background       Free the notebook. %tpu_wait joins the statement.
        --resume           After a lost host, load the newest save and run it again.
        -i, --input A,B    Push these variables before it.
        -o, --output A,B   Pull these variables after it.

        Example:
            %tpu --hosts 0 print(jax.local_devices())
        """
        from tpunb.magics.commands.run_cell import run_cell

        options, statement = split_statement(line)
        run_cell(self.shell, join(self.shell, current()), statement, options, 1)

    @line_magic
    def tpu_wait(self, line: str) -> None:
        """%tpu_wait [--driver]

        Join the cell that is running on the slice. Stop here stops it.

        --driver  Join the driver's cell instead.

        Example:
            %tpu --background train()
            %tpu_wait
        """
        from tpunb.magics.display.background import wait_for_cell

        wait_for_cell(self.shell, remote_for(self.shell, _WAIT.parse(line).driver))

    @line_magic
    def tpu_stacks(self, line: str) -> None:
        """%tpu_stacks [--driver]

        Show where each host and its threads are now, even if they hang.

        --driver  Show where the driver is instead.

        Example:
            %tpu --background train()
            %tpu_stacks
        """
        from tpunb.protocol.reports import describe_stacks

        print(describe_stacks(remote_for(self.shell, _STACKS.parse(line).driver).stacks()))

    @line_magic
    def tpu_check(self, line: str) -> None:
        """%tpu_check NAME…

        Tell whether these variables are equal on all hosts, replicated arrays included, and show
        the first leaf that is not.

        Example:
            %tpu_check params key
        """
        names = _CHECK.parse(line).names
        for name, difference in current().check(*names).items():
            print(difference or f"{name} is equal on all hosts.")

    @line_magic
    def tpu_debug(self, line: str) -> None:
        """%tpu_debug [HOST] [--driver]

        Open pdb on the last cell's error. A collective there is refused, since only one host
        would launch it.

        HOST, --host HOST  The host to look at. By default the first that raised.
        --driver           Look at the driver's error instead.

        Example:
            %tpu_debug 2
        """
        from IPython.core.error import StdinNotImplementedError

        from tpunb._util.hostsets import parse_hosts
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
