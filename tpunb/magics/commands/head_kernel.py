"""`%%tpu_driver`."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class

from tpunb.client.notebook.lines import cell_parser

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
        """%%tpu_driver [--shape 4x4:v6e] [--slices N] [--idle 60m] [--env NAME[=VALUE]] [OPTIONS]

        Run the cell on the head as a Ray driver that is already connected, in a lasting namespace.

        --shape 4x4:v6e     First make such slices exist, without holding them.
        --slices N          How many of them. By default 1.
        --wait 30m          How long to wait for a RayCluster's new hosts. By default 30m.
        --idle 60m          End the driver after this long idle. By default 60m.
        --env NAME[=VALUE]  Set a variable, by default to the notebook's value. Repeatable.
        --timeout 10m       Stop the cell after this long, and fail it.
        --background        Free the notebook. %tpu_wait --driver joins the cell.
        -i, --input NAME    Push these variables before the cell.
        -o, --output NAME   Pull these variables after it.

        Example:
            %%tpu_driver --shape 4x4:v6e
            import ray
            ray.cluster_resources()["TPU"]
        """
        from tpunb.client.notebook import choices
        from tpunb.hardware.parsing import parse_shape
        from tpunb.magics.commands.run_cell import run_cell
        from tpunb.magics.display.background import show_missed_cell
        from tpunb.magics.display.stage_view import StageView
        from tpunb.magics.remotes import join
        from tpunb.protocol import wire

        options = _DRIVER.parse(line)
        shape = options.shape and parse_shape(*options.shape)
        with StageView(self.shell) as view:
            driver, is_new = choices.use_driver(options.idle, options.env, view.on_stage)
            if shape:
                driver.ensure(shape, options.slices, options.wait, view.on_stage)
            view.finish()
        if is_new:
            show_missed_cell(self.shell, join(self.shell, driver))
        result = run_cell(self.shell, driver, cell, options, 2)
        for port, route in wire.find_serving(result.hosts[0].stdout if result else ""):
            print(f"From this notebook: {driver.url(route, port)}")
