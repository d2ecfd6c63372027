"""The magics that connect, reserve, inspect, restart and release.

The client is imported on first use, which keeps `%load_ext tpunb` quick.
"""

from __future__ import annotations

from IPython.core.magic import Magics, line_magic, magics_class

from tpunb.client.current import current, in_use
from tpunb.errors import ShapeError
from tpunb.hardware.chips import CHIPS
from tpunb.magics.arguments import LineParser

_CONNECT = LineParser("%tpu_connect", "local | http://HEAD:8265")
_CONNECT.add_argument("target", nargs="?")

_SLICE = LineParser(
    "%tpu_slice",
    "TOPOLOGY CHIP [--slices N] [--name NAME] [--wait 30m] [--idle 60m] [--env NAME[=VALUE]]",
)
_SLICE.add_argument("shape", nargs="*")
_SLICE.add_argument("--slices", type=int, default=1)
_SLICE.add_argument("--name")
_SLICE.add_argument("--wait", default="30m")
_SLICE.add_argument("--idle")
_SLICE.add_argument("--env", action="append", default=[])

_STATUS = LineParser("%tpu_status")

_RESTART = LineParser("%tpu_restart", "--clear")
_RESTART.add_argument("--clear", action="store_true")

_RELEASE = LineParser("%tpu_release", "[NAME]")
_RELEASE.add_argument("name", nargs="?")


@magics_class
class SliceMagics(Magics):
    @line_magic
    def tpu_connect(self, line: str) -> None:
        """%tpu_connect local | http://HEAD:8265

        Choose the cluster: the emulator, or a Ray dashboard's address.
        """
        from tpunb.client.notebook import switch_cluster

        target = _CONNECT.parse(line).target
        if target is None:
            _CONNECT.error("name a cluster")
        print(switch_cluster(target))

    @line_magic
    def tpu_slice(self, line: str) -> None:
        """%tpu_slice TOPOLOGY CHIP [--slices N] [--name NAME] [--wait 30m] [--idle 60m]
                                 [--env NAME[=VALUE]]

        Reserve a whole slice and start JAX on every host, or reattach to the one held already.
        """
        from tpunb.client.notebook import reserve
        from tpunb.client.overview import describe_slice
        from tpunb.magics.stage_view import StageView

        options = vars(_SLICE.parse(line))
        if not (shape := options.pop("shape")):
            raise ShapeError(
                "%tpu_slice needs a topology and a chip, like: %tpu_slice 4x4 v6e",
                f"The chips are {', '.join(CHIPS)}.",
            )
        with StageView() as view:
            view.finish(describe_slice(reserve(*shape, on_stage=view.on_stage, **options)))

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
        """%tpu_restart --clear

        Start fresh kernels on the same slice.
        """
        from tpunb.magics.stage_view import StageView

        clear = _RESTART.parse(line).clear
        with StageView() as view:
            current().restart(clear=clear, on_stage=view.on_stage)
            view.finish("The kernels are fresh, and their variables are gone.")

    @line_magic
    def tpu_release(self, line: str) -> None:
        """%tpu_release [NAME]

        Give back this notebook's slice, or the one that you hold as NAME.
        """
        from tpunb.client.notebook import release

        print(release(_RELEASE.parse(line).name))
