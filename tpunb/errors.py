"""The errors that tpunb raises: a cause on the first line, then what to do."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpunb.client.results import CellResult


class TpunbError(Exception):
    """Base of every tpunb error."""

    def __init__(self, cause: str, *details: str) -> None:
        super().__init__("\n".join([cause, *(_indent(detail) for detail in details if detail)]))

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback, which would hold only tpunb's frames.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class ShapeError(TpunbError):
    """The text names no TPU shape, or more than one."""


class ClusterError(TpunbError):
    """The cluster or the slice's driver cannot be reached, or refuses."""


class ReservationError(TpunbError):
    """The slice cannot be had, or is no longer held."""


class CellError(TpunbError):
    """A cell failed. `result` holds what each host did, if the cell ran."""

    result: CellResult | None = None


class OutOfStepError(TpunbError):
    """The hosts launched different cross-host programs."""


class HostLostError(TpunbError):
    """A host's kernel or node died."""


def error_named(kind: str, message: str) -> TpunbError:
    """Rebuild an error that crossed the wire as its class name and text."""
    classes = {cls.__name__: cls for cls in TpunbError.__subclasses__()}
    return classes.get(kind, TpunbError)(message)


def stopped(message: str) -> KeyboardInterrupt:
    """A KeyboardInterrupt that a notebook shows as one message, without tpunb's frames."""
    interrupt = KeyboardInterrupt(message)
    rendered = [f"\x1b[31mKeyboardInterrupt\x1b[0m: {message}"]
    interrupt._render_traceback_ = lambda: rendered  # type: ignore[attr-defined]
    return interrupt


def _indent(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.splitlines())
