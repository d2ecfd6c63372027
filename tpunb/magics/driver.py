"""`%%tpu_driver`."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class

from tpunb.magics.cells import cell_parser

_DRIVER = cell_parser("%%tpu_driver", "[--shape 4x4:v6e] [--slices N] [--idle 60m] [--env NAME]")
_DRIVER.add_argument("--shape", nargs="+")
_DRIVER.add_argument("--slices", type=int, default=1)
_DRIVER.add_argument("--wait", default="30m")
_DRIVER.add_argument("--idle")
_DRIVER.add_argument("--env", action="append", default=[])


@magics_class
class DriverMagics(Magics):
    shell: InteractiveShell

    @cell_magic
    def tpu_driver(self, line: str, cell: str) -> None:
        """%%tpu_driver [--shape 4x4:v6e] [--slices N] [--idle 60m] [--env NAME[=VALUE]]

        Run the cell on the head as a Ray driver. It also takes the options of %%tpu.
        """
        from tpunb.client import notebook
        from tpunb.hardware.parsing import parse_shape
        from tpunb.magics.background import show_missed_cell
        from tpunb.magics.remotes import join
        from tpunb.magics.running import run_cell
        from tpunb.magics.stage_view import StageView
        from tpunb.protocol import wire

        options = _DRIVER.parse(line)
        shape = options.shape and parse_shape(*options.shape)
        with StageView(self.shell) as view:
            driver, is_new = notebook.use_driver(options.idle, options.env, view.on_stage)
            if shape:
                driver.ensure(shape, options.slices, options.wait, view.on_stage)
            view.finish()
        if is_new:
            show_missed_cell(self.shell, join(self.shell, driver))
        result = run_cell(self.shell, driver, cell, options, 2)
        for port, route in wire.find_serving(result.hosts[0].stdout if result else ""):
            print(f"From this notebook: {driver.url(route, port)}")
