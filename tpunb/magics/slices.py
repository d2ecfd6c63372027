"""The magics that connect, reserve, inspect, restart and release.

The client is imported on first use, which keeps `%load_ext tpunb` quick.
"""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class
from IPython.display import display

from tpunb.client.current import current, in_use
from tpunb.magics.arguments import LineParser
from tpunb.magics.remotes import remote_for

_CONNECT = LineParser(
    "%tpu_connect", "local | http://HEAD:8265 | [NAMESPACE/]RAYCLUSTER [--context CONTEXT]"
)
_CONNECT.add_argument("--context")
_CONNECT.add_argument("target", nargs="?")

_SLICE = LineParser(
    "%tpu_slice",
    "TOPOLOGY CHIP [--slices N] [--name NAME] [--wait 30m] [--idle 60m] [--env NAME[=VALUE]] "
    "[--pip PACKAGES] [--sync PATH] [--force]",
)
_SLICE.add_argument("shape", nargs="*")
_SLICE.add_argument("--slices", type=int, default=1)
_SLICE.add_argument("--name")
_SLICE.add_argument("--wait", default="30m")
_SLICE.add_argument("--idle")
_SLICE.add_argument("--env", action="append", default=[])
_SLICE.add_argument("--pip", nargs="+", action="extend", default=[])
_SLICE.add_argument("--sync", nargs="?", const=".", action="append", default=[])
_SLICE.add_argument("--force", action="store_true")

_MONITOR = LineParser("%tpu_monitor")
_STATUS = LineParser("%tpu_status")

_RESTART = LineParser("%tpu_restart", "[--clear] [--driver]", driver=True)
_RESTART.add_argument("--clear", action="store_true")

_RELEASE = LineParser("%tpu_release", "[NAME] [--force] [--driver]", driver=True)
_RELEASE.add_argument("--force", action="store_true")
_RELEASE.add_argument("name", nargs="?")


@magics_class
class SliceMagics(Magics):
    shell: InteractiveShell

    @line_magic
    def tpu_connect(self, line: str) -> None:
        """%tpu_connect local | http://HEAD:8265 | [NAMESPACE/]RAYCLUSTER [--context CONTEXT]

        Choose the cluster: the emulator, a Ray dashboard's address or a RayCluster.
        Bare: choose from a list.
        """
        from tpunb.client.notebook import switch_cluster

        options = _CONNECT.parse(line)
        if options.target:
            print(switch_cluster(options.target, options.context))
        else:
            from tpunb.widgets.connector import Connector

            display(Connector(options.context))

    @line_magic
    def tpu_slice(self, line: str) -> None:
        """%tpu_slice TOPOLOGY CHIP [--slices N] [--name NAME] [--wait 30m] [--idle 60m]
                                 [--env NAME[=VALUE]] [--pip PACKAGES] [--sync PATH] [--force]

        Reserve a whole slice and start JAX on every host, or reattach to the one held already.
        With no shape: the picker.
        """
        from tpunb.magics.reserving import pick, reserve_and_show

        options = vars(_SLICE.parse(line))
        if shape := options.pop("shape"):
            reserve_and_show(self.shell, shape, options)
        else:
            pick(options, _SLICE.unparse(options, leave_out="slices"))

    @line_magic
    def tpu_monitor(self, line: str) -> None:
        """%tpu_monitor

        Plot every chip's utilization and memory, live.
        """
        from tpunb.widgets.monitor import Monitor

        _MONITOR.parse(line)
        Monitor(current(), self.shell).show()

    @line_magic
    def tpu_status(self, line: str) -> None:
        """%tpu_status

        Show the cluster's slices and who holds them.
        """
        from tpunb.client.notebook import cluster_in_use
        from tpunb.client.overview import describe_cluster

        _STATUS.parse(line)
        print(describe_cluster(cluster_in_use(), in_use.slice))

    @line_magic
    def tpu_restart(self, line: str) -> None:
        """%tpu_restart [--clear]

        Start fresh kernels on the same slice, and bring the variables back unless --clear.
        """
        from tpunb.magics.stage_view import StageView
        from tpunb.protocol.reports import describe_restored

        options = _RESTART.parse(line)
        remote = remote_for(self.shell, options.driver)
        with StageView(self.shell) as view:
            view.finish(
                describe_restored(remote.restart(clear=options.clear, on_stage=view.on_stage))
            )

    @line_magic
    def tpu_release(self, line: str) -> None:
        """%tpu_release [NAME] [--force]

        Give back this notebook's slice, or the one that you hold as NAME.
        """
        from tpunb.client.notebook import release

        print(release(**vars(_RELEASE.parse(line))))
