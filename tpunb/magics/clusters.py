"""`%tpu_cluster` and `%tpu_doctor`."""

from __future__ import annotations

from IPython.core.error import StdinNotImplementedError
from IPython.core.magic import Magics, line_magic, magics_class

from tpunb.errors import TpunbError
from tpunb.magics.arguments import LineParser

_CLUSTER = LineParser(
    "%tpu_cluster",
    "print|create SHAPE… [--name NAME] [--namespace NS] [--max-slices N] [--spot] …, or "
    "delete [NAMESPACE/]NAME; with [--context CONTEXT] [--yes]",
)
_CLUSTER.add_argument("action", type=str.lower, choices=["print", "create", "delete"])
_CLUSTER.add_argument("subjects", nargs="+")
_CLUSTER.add_argument("--max-slices", type=int)
for _flag in ("--yes", "--spot", "--flex-start"):
    _CLUSTER.add_argument(_flag, action="store_true")
for _flag in (
    *("--context", "--name", "--namespace", "--idle-timeout", "--reservation", "--queue"),
    *("--service-account", "--image", "--ray-version", "--user", "--bucket"),
):
    _CLUSTER.add_argument(_flag)

_DOCTOR = LineParser("%tpu_doctor", "[TARGET] [--context CONTEXT] [--slice 4x4:v6e]")
_DOCTOR.add_argument("target", nargs="?")
_DOCTOR.add_argument("--context")
_DOCTOR.add_argument("--slice", nargs="+", default=[])


@magics_class
class ClusterMagics(Magics):
    @line_magic
    def tpu_cluster(self, line: str) -> None:
        """%tpu_cluster print|create SHAPE… [OPTIONS], or %tpu_cluster delete [NAMESPACE/]NAME

        Print, create or delete a RayCluster. `tpunb manifest --help` explains the options.
        """
        from tpunb.client import rayclusters
        from tpunb.clusters.kuberay.manifest import ClusterOptions, manifest_text
        from tpunb.hardware.parsing import parse_shapes

        typed = {
            name: value for name, value in vars(_CLUSTER.parse(line)).items() if value is not None
        }
        action, subjects, context = (
            typed.pop("action"),
            typed.pop("subjects"),
            typed.pop("context", None),
        )
        confirm = (lambda _: True) if typed.pop("yes") else _ask
        if action == "print":
            print(manifest_text(parse_shapes(subjects), ClusterOptions(**typed)), end="")
        elif action == "create":
            print(rayclusters.create(parse_shapes(subjects), context, confirm, **typed))
        elif subjects[1:]:
            _CLUSTER.error("delete takes one cluster")
        else:
            namespace = f"{typed['namespace']}/" if "namespace" in typed else ""
            print(rayclusters.delete(namespace + subjects[0], context, confirm))

    @line_magic
    def tpu_doctor(self, line: str) -> None:
        """%tpu_doctor [TARGET] [--context CONTEXT] [--slice 4x4:v6e]

        Check the whole path to a cluster. With --slice, also reserve one and try it.
        """
        from tpunb.client.notebook import chosen_target
        from tpunb.doctor.report import examine

        options = _DOCTOR.parse(line)
        examine(options.target or chosen_target(), options.context, " ".join(options.slice), print)


def _ask(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except (StdinNotImplementedError, EOFError):
        raise TpunbError(question, "Nobody is there to answer. Add --yes to go ahead.") from None
