"""The errors that tpunb raises: a cause on the first line, then what to do."""

from __future__ import annotations

from typing import Any


class TpunbError(Exception):
    """Base of every tpunb error. It is also raised itself, as for a bad option.

    Args:
        cause: The message's first line.
        *details: What to do about it, indented below the cause.

    Example:
        try:
            tpu_slice.pull("loss")
        except tpunb.TpunbError as error:
            print(error)
    """

    remote: Any = None  # the slice or driver whose cell a notebook was running

    def __init__(self, cause: str, *details: str) -> None:
        super().__init__("\n".join([cause, *(_indent(detail) for detail in details if detail)]))

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback, which would hold only tpunb's frames.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class ShapeError(TpunbError):
    """The text names no shape, or more than one.

    Example:
        try:
            tpunb.parse_shape("4x6 v6e")
        except tpunb.ShapeError as error:
            print(error)  # lists the nearest topologies
    """


class ClusterError(TpunbError):
    """The cluster or the slice's driver cannot be reached, or refuses.

    Example:
        try:
            cluster = tpunb.connect("ml/my-cluster")
        except tpunb.ClusterError:
            cluster = tpunb.connect("local")
    """


class ReservationError(TpunbError):
    """The slice cannot be had, or is no longer held.

    Example:
        try:
            tpu_slice = cluster.reserve("4x4 v6e", wait="1m")
        except tpunb.ReservationError as error:
            print(error)
    """

    ending: Any = None  # the driver's last message, if the slice is no longer held


class CellError(TpunbError):
    """A cell raised or timed out.

    Attributes:
        result: A `CellResult` with what each host did, or None if the cell did not run.

    Example:
        try:
            tpu_slice.run("1 / 0")
        except tpunb.CellError as error:
            error.result.hosts[0].error.name  # "ZeroDivisionError"
    """

    result: Any = None  # a CellResult
    is_timeout = False


class OutOfStepError(TpunbError):
    """The hosts did not all reach the same cross-host program, as after an error on one.

    None launched it, so the next cell can run. With `guard="detect"` some have, and cells are
    refused until a restart: the slice's state is then `out of step`.

    Example:
        try:
            tpu_slice.run("train()")
        except tpunb.OutOfStepError:
            tpu_slice.run("save(params)")
    """


class SaveError(TpunbError):
    """A save cannot be made, found or loaded. The live variables and earlier saves stay.

    Example:
        try:
            tpu_slice.load("before-lr-change")
        except tpunb.SaveError as error:
            print(error)
    """


class HostLostError(TpunbError):
    """A host's kernel or node died. Cells are refused until a restart, which loads the newest save.

    Example:
        try:
            tpu_slice.run("train()")
        except tpunb.HostLostError:
            tpu_slice.restart()
    """


class UnconfirmedError(SaveError):
    """A hibernation would lose something, so the slice stays until the user agrees."""

    def __init__(self, unsaved: str, *advice: str) -> None:
        super().__init__("The slice stays, since not everything can be saved.", unsaved, *advice)
        self.unsaved = unsaved


def error_named(kind: str, message: str) -> TpunbError:
    """Rebuild an error that crossed the wire as its class name and text."""
    classes = {cls.__name__: cls for cls in TpunbError.__subclasses__()}
    return classes.get(kind, TpunbError)(message)


def stopped(message: str) -> KeyboardInterrupt:
    """A KeyboardInterrupt that a notebook shows as one message, without tpunb's frames."""
    interrupt = KeyboardInterrupt(message)
    title = "\x1b[31mKeyboardInterrupt\x1b[0m"
    interrupt._render_traceback_ = lambda: [f"{title}: {interrupt}"]  # type: ignore[attr-defined]
    return interrupt


def _indent(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.splitlines())
