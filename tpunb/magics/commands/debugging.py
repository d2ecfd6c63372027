"""`%tpu_debug`, and IPython's `%debug` and `%tb` after an error on the slice."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from IPython.core.error import StdinNotImplementedError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class

from tpunb._util.hostsets import parse_hosts
from tpunb.client.notebook.arguments import LineParser
from tpunb.errors import TpunbError
from tpunb.magics.remotes import remote_for

if TYPE_CHECKING:
    from tpunb.client.remote import Remote

_DEBUG = LineParser("%tpu_debug", "[HOST] [--driver]", driver=True)
_DEBUG.add_argument("host", nargs="?")
_DEBUG.add_argument("--host", dest="named_host")


@magics_class
class DebugMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        debug_here, show_here = shell.debugger, shell.find_line_magic("tb")

        def debugger(force: bool = False) -> None:
            if not (remote := _raised_on()):
                debug_here(force)
            elif force or shell.call_pdb:
                post_mortem(remote)

        @functools.wraps(show_here)
        def show_traceback(line: str) -> None:
            from tpunb.protocol.reports import describe_errors

            result = getattr(getattr(sys, "last_value", None), "result", None)
            if not (_raised_on() and result and result.errors):
                return show_here(line)
            print(describe_errors(result.errors, with_all_frames=True), file=sys.stderr)

        shell.debugger = debugger
        shell.register_magic_function(show_traceback, "line", "tb")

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
        options = _DEBUG.parse(line)
        post_mortem(remote_for(self.shell, options.driver), options.host or options.named_host)


def post_mortem(remote: Remote, typed_host: str | None = None) -> None:
    from tpunb.protocol.messages import Debug

    first = remote.status().raised_on[:1] or 0
    [host, *others] = parse_hosts(typed_host or first, len(remote.hosts))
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


def _raised_on() -> Remote | None:
    """Where the notebook's last error was raised, unless that was here."""
    return getattr(getattr(sys, "last_value", None), "remote", None)
