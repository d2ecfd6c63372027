"""Moves a session to another shape. The old slice is held until the new one has the variables."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tpunb.client.attachment import ANSWER_S
from tpunb.client.reserving import registry
from tpunb.client.slice import Slice
from tpunb.clusters.target import OnStage
from tpunb.errors import ReservationError, TpunbError
from tpunb.protocol import messages as m
from tpunb.protocol.saves import Save
from tpunb.store.meshes import check_meshes

_HAND_OVER_S = 30


def move_session(
    old: Slice,
    devices: int,
    reserve: Callable[[m.Reserve], Slice],
    request: m.Reserve,
    load: m.Load,
    on_stage: OnStage,
) -> Slice:
    """`reserve` gives a second slice of the same name. The caller gives it back if this raises."""
    status = old.status()
    if status.state == "running":
        raise ReservationError("A cell is running on the slice.", "Stop it, or wait for its end.")
    if save := old._make_save(m.MakeSave(why="resize"), on_stage):
        check_meshes(save.meshes, devices, load.meshes)  # before a wait that may be long
    assert request.terms
    _carry_terms(old, status.spending, request.terms)
    given = old._control.ask(m.GetEnv(), ANSWER_S)
    assert isinstance(given, m.Env)
    new = reserve(request.model_copy(update={"env": given.env, "idle_s": status.idle_limit_s}))
    keep = m.Keep(
        store=status.keeping.store,
        store_id=status.keeping.store_id,
        autosave_s=status.keeping.autosave_s,
        answers=given.answers,
    )
    new._ask_in_stages(keep, on_stage)
    new._synced = old._synced
    old.follows_resizes = False
    try:
        save = _last_save(old, on_stage)
        for folder in new._synced.values():
            folder.forget()
        new._ship_changes()
        if save:
            wake = load.model_copy(update={"name": save.name, "is_wake": True})
            new.woken = new._ask_in_stages(wake, on_stage).restored
        _hand_over(old, new)
    except BaseException:
        old.follows_resizes = True
        with contextlib.suppress(TpunbError):
            old._control.ask(m.EndResize(moved_to=None), ANSWER_S)
        raise
    return new


def _carry_terms(old: Slice, spending: m.Spending, terms: m.Terms) -> None:
    """What is left of its limits goes along."""
    cost = old.cost()
    terms.whole = spending.given
    terms.budget = max(0.01, cost.budget - (cost.dollars or 0)) if cost.budget else 0
    terms.max_s = max(1, cost.max_s - cost.held_s) if cost.max_s else 0
    if spending.is_price_given and terms.chip == old.shape.chip.name:
        terms.price = spending.price
        terms.is_price_given = True
    if terms.budget and not terms.price:
        raise ReservationError(
            f"Its budget needs a price, and tpunb knows none for this {terms.chip}.",
            f"Set TPUNB_PRICE={terms.chip}=DOLLARS, or run its %tpu_slice line with --budget off.",
        )


def _last_save(old: Slice, on_stage: OnStage) -> Save | None:
    """From here on, the old slice's cells wait."""
    try:
        saves: list[Save] = old._ask_in_stages(m.End(cause="resize"), on_stage).saves
        return saves[0] if saves else None
    except ReservationError as error:
        if error.ending and error.ending.is_saved:  # it has hibernated during the wait
            return error.ending.save
        raise


def _hand_over(old: Slice, new: Slice) -> None:
    """The record changes first, since the old slice's other clients look for it there."""
    new._record = new._record.model_copy(update=old._record.notebook_fields())
    new._record.is_added = old._record.is_added
    new._record.note_synced(new._synced.values())
    registry.save(new._record)
    try:
        old._control.ask(m.EndResize(moved_to=new.job_id), _HAND_OVER_S)
    except TpunbError:
        if not (old.ending and (old.ending.moved_to or old.ending.is_saved)):
            registry.save(old._record)
            raise
    new._remember_session(new.status().keeping)
