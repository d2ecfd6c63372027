"""Runs a cell again after a lost host, from the newest save."""

from __future__ import annotations

import ast
from collections.abc import Awaitable, Callable

from tpunb.driver.hosts.restart import Restarter
from tpunb.driver.saves.keeper import Keeper
from tpunb.errors import HostLostError
from tpunb.protocol import messages as m
from tpunb.protocol.reports import describe_restored

MOST_FRUITLESS = 3  # losses in a row with no save between them, as when the cell itself crashes


async def run_resuming(
    run: Callable[[], Awaitable[m.Finished]],
    keeper: Keeper,
    restarter: Restarter,
    say: Callable[[str], None],
) -> m.Finished:
    fruitless, base = 0, keeper.latest
    while True:
        try:
            if fruitless:
                restored = await restarter.restart(keep=True)
                say(describe_restored(restored, "The cell runs again from its first line."))
            return await run()
        except HostLostError as error:
            fruitless = fruitless + 1 if keeper.latest is base else 1
            base = keeper.latest
            if fruitless >= MOST_FRUITLESS:
                why = f"--resume gave up after {fruitless} losses with no save between them."
                raise HostLostError(str(error), why) from None
            say(f"{str(error).splitlines()[0]} Getting the slice back.")


def find_restart_trap(code: str) -> str | None:
    """A warning, if running the cell again would not carry on where it was."""
    try:
        statements = ast.parse(code).body
    except (SyntaxError, ValueError):
        return None
    assigned: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.Assign):
            assigned |= {name for target in statement.targets for name in _names(target)} - _names(
                statement.value
            )
        elif isinstance(statement, ast.While):
            if reset := assigned & _names(statement.test) & _changed_in(statement):
                return (
                    f"A resume runs this cell again, which sets {min(reset)} back while the rest "
                    "comes from the save. Set it in an earlier cell."
                )
        elif isinstance(statement, ast.For) and _names(statement.iter).isdisjoint(
            _changed_in(statement)
        ):
            return (
                f"A resume starts the loop over {ast.unparse(statement.iter)[:40]} from its "
                "beginning, with the saved state. To carry on instead, write it as: while step < N"
            )
    return None


def _names(node: ast.AST) -> set[str]:
    return {found.id for found in ast.walk(node) if isinstance(found, ast.Name)}


def _changed_in(node: ast.AST) -> set[str]:
    names = [found for found in ast.walk(node) if isinstance(found, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}
