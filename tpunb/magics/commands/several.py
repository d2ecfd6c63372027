"""Several slices in one notebook: `--on`, `%tpu_use` and `%tpu_copy`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class

from tpunb.client.notebook.arguments import LineParser
from tpunb.client.notebook.current import current, directed, worded_for
from tpunb.client.notebook.lines import split_direction
from tpunb.errors import SaveError, TpunbError

# These are about no slice that is held.
_UNDIRECTED = {
    f"tpu_{name}"
    for name in [
        "auto",
        "cluster",
        "service",
        "connect",
        "copy",
        "doctor",
        "driver",
        "fit",
        "show",
        "slice",
        "status",
        "use",
    ]
}

_USE = LineParser("%tpu_use", "[NAME]")
_USE.add_argument("name", nargs="?")
_COPY = LineParser("%tpu_copy", "NAME… [--from SLICE] [--to SLICE] [--mesh data=8,model=4]")
_COPY.add_argument("names", nargs="+")
_COPY.add_argument("--from", dest="source")
_COPY.add_argument("--to")
_COPY.add_argument("--mesh", action="append", default=[])


def taking_direction(name: str, magic: Callable[..., Any]) -> Callable[..., Any]:
    """The magic, with `--on NAME` if it is about a slice."""

    @functools.wraps(magic)
    def run(line: str, *cell: str) -> Any:
        wanted, rest = split_direction(line, has_statement=name == "tpu" and not cell)
        if wanted is None:
            return magic(line, *cell)
        from tpunb.client.notebook.choices import named

        token = directed.set(held := named(wanted))
        try:
            return magic(rest, *cell)
        except (TpunbError, KeyboardInterrupt) as error:
            error.args = (worded_for(held, error),)
            raise
        finally:
            directed.reset(token)

    return magic if name in _UNDIRECTED else run


@magics_class
class SeveralMagics(Magics):
    shell: InteractiveShell

    @line_magic
    def tpu_use(self, line: str) -> None:
        """%tpu_use [NAME]

        Make one of your slices the default for every magic without --on. Bare, it says which is.

        NAME  Its --name. The slice that this notebook reserved without one is called main.

        Example:
            %tpu_use eval
        """
        from tpunb.client.notebook.choices import use

        held = use(name) if (name := _USE.parse(line).name) else current()
        print(f"Magics go to {held.name}, a {held.size}.")

    @line_magic
    def tpu_copy(self, line: str) -> None:
        """%tpu_copy NAME… [--from SLICE] [--to SLICE] [--mesh data=8,model=4]

        Copy variables from one slice's hosts to another's, resharded. A loop that runs on the
        source in the background is read between two steps, and goes on.

        --from SLICE           By default the default slice.
        --to SLICE             By default the default slice.
        --mesh data=8,model=4  The axes that their mesh gets. By default its data axis is scaled.

        Example:
            %tpu_copy params --from train --to eval
        """
        from tpunb.client.notebook.choices import named
        from tpunb.magics.display.stage_view import StageView
        from tpunb.protocol.reports import describe_copy

        options = _COPY.parse(line)
        if not (options.source or options.to):
            _COPY.error("it needs --from or --to")
        source, other = (
            named(name) if name else current() for name in (options.source, options.to)
        )
        with StageView(self.shell) as view:
            done = source.copy_to(other, *options.names, mesh=options.mesh, on_stage=view.on_stage)
            said = describe_copy(done, other.name)
            if done.lost:
                raise SaveError(said)
            view.finish(said)
