"""The magics that connect, reserve, inspect, restart and release.

The client is imported on first use, which keeps `%load_ext tpunb` quick.
"""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class

from tpunb.client.notebook.arguments import LineParser
from tpunb.client.notebook.current import current, in_use, slice_if_any
from tpunb.client.notebook.lines import SLICE
from tpunb.magics.remotes import remote_for

_CONNECT = LineParser(
    "%tpu_connect", "local | http://HEAD:8265 | [NAMESPACE/]RAYCLUSTER [--context CONTEXT]"
)
_CONNECT.add_argument("--context")
_CONNECT.add_argument("target", nargs="?")

_MONITOR = LineParser("%tpu_monitor")
_STATUS = LineParser("%tpu_status")
_LOGS = LineParser("%tpu_logs", "[NAME]")
_LOGS.add_argument("name", nargs="?")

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

        Choose the cluster: the emulator, a Ray dashboard's address or a RayCluster. Bare, it lists
        them. Without this magic the cluster is TPUNB_CLUSTER, or else local.

        --context CONTEXT  For a RayCluster, the kubeconfig's context.

        Example:
            %tpu_connect ml/my-cluster
        """
        from tpunb.client.notebook.choices import switch_cluster

        options = _CONNECT.parse(line)
        if options.target:
            print(switch_cluster(options.target, options.context))
        else:
            from tpunb.widgets.connector import Connector

            Connector(options.context).show()

    @line_magic
    def tpu_slice(self, line: str) -> None:
        """%tpu_slice TOPOLOGY CHIP [--slices N] [--name NAME] [--wait 30m] [--idle 60m]
                                 [--env NAME[=VALUE]] [--pip PACKAGES] [--sync PATH]
                                 [--guard agree|detect] [--force] [--store PATH] [--autosave 10m]
                                 [--fresh] [--mesh data=8,model=4] [--without NAME] [--add]
                                 [--price 1.35] [--budget 50] [--max-time 8h]

        Reserve a whole slice and start JAX on every host, or reattach to the one held already.
        It wakes a hibernated session of the same name. With no shape, it opens the picker, or
        applies its options to the slice that is held.

        --slices N          Join N slices in one JAX job, up to 256. By default 1.
        --name NAME         What to hold it as. By default from the user, machine and notebook.
        --wait 30m          How long to wait for a slice to come free, or up. By default 30m.
        --idle 60m          Release it after this long idle. By default 60m.
        --env NAME[=VALUE]  Set a variable, by default to the notebook's value. Repeatable.
        --pip PACKAGES      Install these, as %tpu_pip does.
        --sync [PATH]       Ship this folder, as %tpu_sync does. Repeatable.
        --exclude PATTERN   Leave these out of it.
        --guard detect      Compare hosts after launches, not before. For very short steps.
        --force             Take over a slice of that name from another owner.
        --store PATH        Where to save: a bucket, a folder that all hosts share, head or none.
        --autosave 10m      Save this often, between cells or between a loop's steps.
        --fresh             Start empty, and leave a hibernated session asleep.
        --add               Hold it beside the default slice, for magics with --on NAME.
        --price 1.35        Dollars for a chip-hour, in place of the estimate.
        --budget 50         Stop, save and release when it has cost this many dollars.
        --max-time 8h       The same, when it has been held for this long.
        --mesh, --without   For a wake on another shape, as for %tpu_load.

        Example:
            %tpu_slice 4x4 v6e --idle 2h --pip optax
        """
        from tpunb.magics.commands.reserve import held_as_meant, pick, reserve_and_show

        options = vars(SLICE.parse(line))
        if shape := options.pop("shape"):
            reserve_and_show(self.shell, shape, options)
        elif (typed := SLICE.unparse(options, "slices")) and (held := held_as_meant(options)):
            reserve_and_show(self.shell, [str(held.shape)], {**options, "slices": held.slices})
        else:
            pick(options, typed)

    @line_magic
    def tpu_monitor(self, line: str) -> None:
        """%tpu_monitor

        Plot every chip's utilization and memory, live. It works while a cell runs.

        Example:
            %tpu_monitor
        """
        from tpunb.widgets.monitor import Monitor

        _MONITOR.parse(line)
        Monitor(current(), self.shell).show()

    @line_magic
    def tpu_status(self, line: str) -> None:
        """%tpu_status

        Show the cluster's slices and who holds them, and for your own the state and the cost.
        It lists your hibernated sessions. It also takes back the hosts that tpunb added for slices
        which have since ended.

        Example:
            %tpu_status
        """
        from tpunb.client.notebook.choices import cluster_in_use
        from tpunb.client.notebook.overview import describe_cluster

        _STATUS.parse(line)
        print(describe_cluster(cluster_in_use(), in_use.slice))

    @line_magic
    def tpu_logs(self, line: str) -> None:
        """%tpu_logs [NAME]

        Print versions and the logs of the notebook, the driver and the hosts, with no secret.

        NAME  The slice or driver. By default this notebook's, or all of yours if it has none.

        Example:
            %tpu_logs train
        """
        from tpunb.client.logs import gather_logs

        name = _LOGS.parse(line).name
        print(
            gather_logs(name or next((r.name for r in (slice_if_any(), in_use.driver) if r), None))
        )

    @line_magic
    def tpu_restart(self, line: str) -> None:
        """%tpu_restart [--clear] [--driver]

        Start fresh kernels on the same slice, and bring the variables back. It lists those that it
        could not keep. After a lost host, it gets a slice again and loads the newest save.

        --clear   Drop the variables.
        --driver  Restart the driver instead. That needs --clear.

        Example:
            %tpu_restart --clear
        """
        from tpunb.magics.display.stage_view import StageView
        from tpunb.protocol.reports import describe_restored

        options = _RESTART.parse(line)
        remote = remote_for(self.shell, options.driver)
        with StageView(self.shell) as view:
            view.finish(
                describe_restored(remote.restart(clear=options.clear, on_stage=view.on_stage))
            )

    @line_magic
    def tpu_release(self, line: str) -> None:
        """%tpu_release [NAME] [--force] [--driver]

        Give back this notebook's slice, or end its driver if that is all it has. The variables and
        the hosts' working folders go with it. %tpu_hibernate keeps them. The saves that you asked
        for stay, and the newest automatic one can be loaded for 7 days.

        NAME      Release what is held under this name instead.
        --force   Release it even if it is another owner's.
        --driver  End this notebook's driver instead.

        Example:
            %tpu_release
        """
        from tpunb.client.notebook.choices import release

        print(release(**vars(_RELEASE.parse(line))))
