"""The one table of how a slice ends. The manual shows the same table. Pure."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from tpunb.protocol.saves import Why


class Cause(Enum):
    """When two meet, the later in this list takes over."""

    LOST_HOST = "Notice of a lost host"
    IDLE = "The idle limit"
    THEN_RELEASE = "`--then release`, a job or a `with` block"
    THEN_HIBERNATE = "`--then hibernate`"
    RESIZE = "`%tpu_resize`"
    HIBERNATE = "`%tpu_hibernate`"
    RELEASE_AFTER_ERROR = "`--then release`, a job or a `with` block, after an error"
    LIMIT = "`--budget` or `--max-time`"
    SIGTERM = "SIGTERM to the driver, as when Ray stops its job"
    RELEASE = "`%tpu_release`"

    def outranks(self, other: Cause) -> bool:
        return list(Cause).index(self) > list(Cause).index(other)


class RunningCell(Enum):
    PAUSED = "Stops at the step that is saved"
    STOPPED = "Is stopped at a common step"
    LEFT = "Has hung, and is saved as it stands"
    AWAITED = "Ends first"
    DROPPED = "Goes with the slice"


class NewCell(Enum):
    CALLS_IT_OFF = "Keeps the slice"
    WAITS = "Waits"
    REFUSED = "Is refused"


class IfSaveFails(Enum):
    STAYS = "The slice stays"
    RETRIES = "Tries for 10 minutes, then the slice goes"
    GOES = "The slice goes"


@dataclass(frozen=True)
class Rule:
    running_cell: RunningCell
    new_cell: NewCell
    saves: Why | None = None  # the variables and the working folder
    if_save_fails: IfSaveFails = IfSaveFails.GOES
    asks: bool = False  # before it lets go of something that cannot be saved
    ends_session: bool = False  # its automatic saves go, the newest after a week

    @property
    def is_final(self) -> bool:
        return self.new_cell is NewCell.REFUSED


C, N, F = RunningCell, NewCell, IfSaveFails
ENDINGS = {
    Cause.RELEASE: Rule(C.DROPPED, N.REFUSED, ends_session=True),
    Cause.THEN_RELEASE: Rule(C.AWAITED, N.REFUSED, ends_session=True),
    Cause.RELEASE_AFTER_ERROR: Rule(C.DROPPED, N.REFUSED),
    Cause.HIBERNATE: Rule(C.PAUSED, N.WAITS, "hibernate", F.STAYS, asks=True),
    Cause.THEN_HIBERNATE: Rule(C.AWAITED, N.WAITS, "hibernate", F.STAYS),
    Cause.RESIZE: Rule(C.AWAITED, N.WAITS, "resize", F.STAYS),
    Cause.IDLE: Rule(C.LEFT, N.CALLS_IT_OFF, "idle", F.RETRIES),
    Cause.LIMIT: Rule(C.STOPPED, N.REFUSED, "limit", F.RETRIES),
    Cause.SIGTERM: Rule(C.STOPPED, N.REFUSED, "sigterm", F.GOES),
    Cause.LOST_HOST: Rule(C.PAUSED, N.WAITS, "preemption", F.STAYS),
}


def as_row(cause: Cause) -> str:
    """For the manual."""
    rule = ENDINGS[cause]
    saved = "Everything; asks first if it cannot" if rule.asks else "Everything"
    cells = [
        cause.value,
        saved if rule.saves else "Nothing",
        "Automatic saves; the newest after 7 days" if rule.ends_session else "Nothing",
        rule.if_save_fails.value if rule.saves else "",
        rule.running_cell.value,
        rule.new_cell.value,
    ]
    return f"| {' | '.join(cells)} |"
