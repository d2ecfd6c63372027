"""What `%%tpu_fit` found, as text and as a table with bars."""

from __future__ import annotations

import html
from dataclasses import dataclass, field

from tpunb.fit.attempts import Attempt
from tpunb.hardware.shapes import Shape
from tpunb.units import format_bytes

_WORTH_SAYING = 0.02  # of the limit
_NOT_COUNTED = (
    "Sizes are for one device; v3 and v7x have two to a chip. They count this program alone:\n"
    "not other live arrays, prefetched batches, other programs or fragmentation."
)
_COLUMNS = ("Slice", "Result", "Peak", "Limit", "Arguments", "Temporaries")


@dataclass(repr=False)
class FitResult:
    attempts: list[Attempt] = field(default_factory=list)
    status: str = ""

    @property
    def smallest(self) -> dict[str, Shape]:
        """By chip, among the shapes that were compiled."""
        fitting = [attempt.shape for attempt in self._ordered() if attempt.verdict == "fits"]
        return {shape.chip.name: shape for shape in reversed(fitting)}

    def __repr__(self) -> str:
        rows = [_COLUMNS, *map(_cells, self._ordered())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*table, *self._remarks(), *self._commands()])

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{title}</th>" for title in (*_COLUMNS, "Peak against the limit"))
        rows = [
            f"<tr><td>{'</td><td>'.join([*_cells(a), _bar(a)])}</td></tr>" for a in self._ordered()
        ]
        text = html.escape("\n".join([*self._remarks(), *self._commands()]))
        return f"<table><tr>{head}</tr>{''.join(rows)}</table><pre>{text}</pre>"

    def _ordered(self) -> list[Attempt]:
        return sorted(
            self.attempts, key=lambda attempt: (attempt.shape.chip.name, attempt.shape.chips)
        )

    def _remarks(self) -> list[str]:
        lines = [
            f"{a.shape}: {a.detail}" for a in self._ordered() if a.verdict == "does not divide"
        ]
        for chip in dict.fromkeys(attempt.shape.chip.name for attempt in self._ordered()):
            own = [a for a in self._ordered() if a.shape.chip.name == chip and a.arguments]
            if telling := next((a for a in own if a.verdict == "fits"), own[-1] if own else None):
                lines += _advice(telling)
            if chip not in self.smallest and not self.status:
                lines.append(f"No {chip} topology that was tried fits.")
        return [*lines, _NOT_COUNTED, *filter(None, [self.status])]

    def _commands(self) -> list[str]:
        return [f"%tpu_slice {shape}" for _, shape in sorted(self.smallest.items())]


latest = FitResult()  # the picker marks its shapes


def _advice(attempt: Attempt) -> list[str]:
    least, lines = _WORTH_SAYING * (attempt.limit or attempt.arguments or 0), []
    if large := [
        f"{name} ({format_bytes(size)})" for name, size in attempt.replicated if size > least
    ]:
        lines.append(f"{attempt.shape}: replicated on every device: {', '.join(large)}.")
    if attempt.donatable > least:
        size = format_bytes(attempt.donatable)
        lines.append(
            f"{attempt.shape}: donate_argnums could save up to {size}, where outputs "
            "replace arguments."
        )
    return lines


def _cells(attempt: Attempt) -> tuple[str, ...]:
    sizes = (attempt.peak, attempt.limit, attempt.arguments, attempt.temporaries)
    return (
        str(attempt.shape),
        attempt.verdict,
        *("-" if n is None else format_bytes(n) for n in sizes),
    )


def _bar(attempt: Attempt) -> str:
    """Blue for the arguments and orange for the rest of the peak. The line is the limit."""
    if not (attempt.peak and attempt.limit):
        return ""
    arguments, peak = (
        min(200, round(140 * n / attempt.limit)) for n in (attempt.arguments or 0, attempt.peak)
    )
    stops = f"#0072b2 {arguments}px, #e69f00 {arguments}px {peak}px, transparent {peak}px"
    limit = '<div style="width:140px;height:14px;border-right:2px solid"></div>'
    style = f"width:200px;background:linear-gradient(to right, {stops})"
    return f'<div title="Arguments in blue" style="{style}">{limit}</div>'
