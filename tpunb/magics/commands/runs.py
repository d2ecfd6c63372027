"""`%tpu_runs`."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class

from tpunb.client.notebook.arguments import LineParser, split_names
from tpunb.client.notebook.current import directed
from tpunb.errors import TpunbError

_RUNS = LineParser("%tpu_runs", "[RUN…] [--name SLICE] [--all] [-o NAME] [--tensorboard FOLDER]")
_RUNS.add_argument("runs", nargs="*")
_RUNS.add_argument("--name")
_RUNS.add_argument("--all", action="store_true")
_RUNS.add_argument("-o", "--output")
_RUNS.add_argument("--tensorboard")
_LISTED, _COMPARED = 20, 5


@magics_class
class RunMagics(Magics):
    shell: InteractiveShell

    @line_magic
    def tpu_runs(self, line: str) -> None:
        """%tpu_runs [RUN…] [--name SLICE] [--all] [-o NAME] [--tensorboard FOLDER]

        List your runs and compare the latest curves, even after their slices have gone.

        RUN…                  Ids, or last. One is shown in full, and several are compared.
        --name SLICE          Only that slice's.
        --all                 More than the latest 20, and those started from other machines.
        -o, --output NAME     Keep their points as this DataFrame.
        --tensorboard FOLDER  Write their points there as event files.

        Example:
            %tpu_runs last
        """
        from tpunb.client.notebook.choices import cluster_in_use
        from tpunb.client.runs.library import find_runs
        from tpunb.client.runs.reports import describe_run, describe_runs
        from tpunb.widgets.curves import Curves

        options, cluster, held = _RUNS.parse(line), cluster_in_use(), directed.get()
        names = split_names([options.output or ""])
        runs = cluster.runs(held.name if held else options.name, refresh=options.all)
        chosen = find_runs(runs, options.runs)
        records, most = (
            [run.record for run in chosen or runs],
            len(runs) if options.all else _LISTED,
        )
        print(describe_run(records[0]) if len(chosen) == 1 else describe_runs(records, most))
        logged = [run for run in chosen or runs[-most:] if run.series]
        if (names or options.tensorboard) and not logged:
            raise TpunbError("Those runs logged no points.", "Call tpunb.log in the cell.")
        if names:
            tables = [run.to_dataframe().assign(run=run.id) for run in logged]
            table = __import__("pandas").concat(tables, ignore_index=True)
            self.shell.user_ns.update(dict.fromkeys(names, table))
        for run in logged if options.tensorboard else ():
            print(f"Wrote {run.to_tensorboard(options.tensorboard)}.")
        if shown := logged if chosen else logged[-_COMPARED:]:
            Curves(lambda *asked: [cluster.run_library.curves(run, *asked) for run in shown]).show()
