"""One notebook's choices: which cluster it uses, and which slice its cells go to."""

from __future__ import annotations

import contextlib
import shlex
import time
from typing import Any

from tpunb.client.cluster import Cluster, connect
from tpunb.client.driver import Driver
from tpunb.client.notebook.current import directed, in_use, reserving
from tpunb.client.notebook.reattaching import default_slice, describe_others, own_slices
from tpunb.client.remote import Remote
from tpunb.client.reserving import registry
from tpunb.client.reserving.names import default_driver_name, slice_line, slice_name
from tpunb.client.reserving.renames import this_notebook
from tpunb.client.saves import records
from tpunb.client.slice import Slice
from tpunb.clusters.resolve import resolve_target
from tpunb.clusters.target import OnStage
from tpunb.errors import ClusterError, ReservationError, SaveError, TpunbError
from tpunb.protocol.reports import describe_save

MAIN = "main"


def cluster_in_use() -> Cluster:
    if in_use.failed_connect:
        raise ClusterError(
            "The last %tpu_connect failed, so no cluster is chosen.",
            str(in_use.failed_connect[1]),
            "Run %tpu_connect again, or %tpu_connect local for the emulator.",
        )
    in_use.cluster = in_use.cluster or connect()
    return in_use.cluster


def chosen_target() -> str | None:
    """Even one that failed, which is when a doctor is wanted."""
    if in_use.failed_connect:
        return in_use.failed_connect[0]
    return in_use.cluster.name if in_use.cluster else None


def switch_cluster(target: str, context: str | None = None) -> str:
    if context:
        target = f"{target} --context {shlex.quote(context)}"
    attempt = in_use.connecting = object()
    try:
        cluster = connect(target)
    except TpunbError as error:
        if in_use.connecting is attempt:
            in_use.failed_connect = (target, error)
        raise
    if in_use.connecting is not attempt:
        cluster.close()
        raise ClusterError(f"Another cluster was chosen while {cluster.name} was connecting.")
    in_use.failed_connect = None
    lines = [f"Connected to {cluster.name}."]
    if link := cluster.dashboard_url():
        lines.append(f"Ray's dashboard, while this kernel runs: {link}")
    if cluster.name == "local":
        lines = ["Using the emulator, which starts with the first %tpu_slice."]
    if in_use.cluster is None or in_use.cluster.name != cluster.name:
        if (held := in_use.slice) and held.is_held():
            lines.append(
                f"{held.name} is still held on {held.cluster_name}. "
                f"Give it back with: %tpu_release {held.name}"
            )
        if in_use.cluster:
            in_use.cluster.close()
        in_use.cluster, in_use.slice, in_use.driver = cluster, None, None
    return "\n".join(lines)


def held_slice() -> Slice | None:
    with contextlib.suppress(TpunbError):
        default_slice()
    return in_use.slice if in_use.slice and in_use.slice.is_held() else None


def reserve(*shape: str, name: str | None = None, **options: Any) -> Slice:
    """It becomes the default. Cells wait for it meanwhile."""
    with reserving:
        earlier = in_use.slice
        held = _reserve(shape, name, options)
        _note_default(held, earlier)
    return held


def _reserve(shape: tuple[str, ...], name: str | None, options: dict[str, Any]) -> Slice:
    cluster = cluster_in_use()
    if (
        name is None
        and (last := in_use.slice)
        and (last.is_held() or records.find(cluster.name, last.name))
    ):
        name = last.name  # never a second slice by accident, and one that has hibernated wakes
    elif name is None:
        name = next((r.name for r in own_slices(cluster.name) if cluster.attach(r.name)), None)
    try:
        in_use.slice = cluster.reserve(*shape, name=name, **options)
    except (SaveError, KeyboardInterrupt):  # it can be held all the same
        with contextlib.suppress(TpunbError):
            if isinstance(held := cluster.attach(slice_name(name)), Slice):
                in_use.slice = held
        raise
    return in_use.slice


def add(*shape: str, name: str | None = None, **options: Any) -> Slice:
    """Beside the default slice, which stays the default."""
    if name is None:
        raise TpunbError("--add needs a --name, for --on to call the slice by.")
    if not (default := held_slice() or in_use.slice) or default.name == slice_name(name):
        return reserve(*shape, name=name, **options)
    held = cluster_in_use().reserve(*shape, name=name, **options)
    _mark_added(held, True)
    return held


def named(typed: str) -> Slice:
    """`main` is this notebook's slice with no --name, unless one is called that."""
    cluster, name = cluster_in_use(), slice_name(typed)
    if name == MAIN and not registry.find(cluster.name, name):
        name = slice_name(None)
    if in_use.slice and in_use.slice.name == name and (default := default_slice()):
        return default
    if isinstance(held := cluster.attach(name), Slice):
        return held
    names = [r.name for r in registry.all_records() if r.target == cluster.name and r.shape]
    raise ReservationError(
        f"You hold no slice named {name} on {cluster.name}.",
        f"You have: {', '.join(names)}." if set(names) - {name} else "",
        f"Reserve it with a line like: %tpu_slice 2x2 v5e --name {name} --add",
    )


def use(typed: str) -> Slice:
    held = named(typed)
    _note_default(held, in_use.slice)
    in_use.slice = held
    return held


def _note_default(held: Slice, earlier: Slice | None) -> None:
    """In the records, for this notebook's next kernel and for the status bar."""
    if earlier and earlier.name != held.name:
        _mark_added(earlier, True)
    _mark_added(held, False)


def _mark_added(held: Slice, is_added: bool) -> None:
    record, notebook = held._record, this_notebook()
    if saved := registry.find(record.target, record.name):  # other notebooks write to it too
        record.guests = saved.guests
        record.is_added = saved.is_added
    if not notebook or not record.notebook or record.belongs_to(notebook):
        record.is_added = is_added
    elif is_added:
        record.guests.pop(notebook, None)
    else:
        record.guests[notebook] = time.time()
    registry.update(record)


def use_driver(idle: str | None, env: list[str], on_stage: OnStage) -> tuple[Driver, bool]:
    """Also whether this notebook has only now attached to it."""
    known = in_use.driver
    if known and known.has_ended:
        in_use.driver = None
        known.status()  # raises, saying when and why it went
    if known and not idle and not env:
        return known, False
    driver = in_use.driver = cluster_in_use().driver(idle=idle, env=env, on_stage=on_stage)
    for path, folder in in_use.slice._synced.items() if in_use.slice else ():
        driver.sync(path, exclude=folder.exclude)
    return driver, known is None


def release(name: str | None, force: bool = False, driver: bool = False) -> str:
    """With no name, the notebook's slice, or its driver if that is all it has."""
    if other := directed.get():
        if name or driver:
            raise TpunbError("--on names the slice already.")
        name = other.name
    if in_use.driver and name is None and (driver or in_use.slice is None):
        ending, in_use.driver = in_use.driver, None
        ending.release()
        return f"Released {ending.name}."
    name = name or (default_driver_name() if driver else None)
    held = in_use.slice
    if (
        held
        and not held.is_held()
        and _is_held_anew(held)
        and slice_name(name or held.name) == held.name
    ):
        name = held.name
        held = in_use.slice = None
    if held and force and name is None:
        name = held.name
    elif held and not force and (name is None or slice_name(name) == held.name):
        total = release_slice(held)
        rest = " Its driver runs on until %tpu_release --driver." if in_use.driver else ""
        if any(session.name == held.name for session in cluster_in_use().hibernated()):
            rest += f" It stays hibernated until: %tpu_saves --name {held.name} --delete auto"
        if others := describe_others():
            rest += f" {others}"
        return f"Released {held.name}.{total}{rest}"
    target = in_use.cluster.name if in_use.cluster else resolve_target(None).name
    if name is None:  # after a restart of the kernel, the notebook's slice is still held
        if not (own := own_slices(target if in_use.cluster else None)):
            return describe_others() or "This notebook holds no slice."
        name, target = own[0].name, own[0].target
    name = slice_name(name)
    return f"Released {name}.{release_by_name(name, target, force)}"


def _is_held_anew(ended: Slice) -> bool:
    """As after a wake from the sidebar, or from another machine."""
    return any(holding.job.name == ended.name for holding in cluster_in_use().holdings())


def release_slice(held: Slice) -> str:
    """Returns its total, as a sentence after a space."""
    total = describe_total(held)
    held.release()
    total += _describe_kept_save(held)
    if in_use.slice is held:
        in_use.slice = None
    return total


def describe_total(held: Remote | None) -> str:
    with contextlib.suppress(TpunbError):
        if isinstance(held, Slice) and not held.has_ended:
            return f" It cost {held.cost()}."
    return ""


def hibernate(held: Slice, strict: bool, on_stage: OnStage | None) -> str:
    """Returns a true account of it."""
    total = describe_total(held)
    save = held.hibernate(strict=strict, on_stage=on_stage)
    ended = held.ending
    assert ended
    if ended.is_saved and save and ended.is_of_the_hosts:
        said = describe_save(save)
    elif ended.is_saved and save:
        said = f"There were no new variables to save. It wakes from the save {save.name}."
        said += f"\n{ended.unsaved}"
    else:
        said = ended.unsaved or "There was nothing to save."
    line = slice_line(held.shape, held.slices, held.name, ended.env_names)
    line += " --add" if held._record.is_added else ""
    return f"{said.strip()}\nThe chips are free.{total}" + (
        f" Wake it with: {line}" if save else ""
    )


def release_on(cluster: Cluster, name: str, force: bool) -> str:
    """Returns what it cost, as from `describe_total`."""
    held = None
    with contextlib.suppress(TpunbError):  # a release needs no driver that answers
        held = cluster.attach(name)
    total = describe_total(held)
    cluster.release(name, force=force)
    return total + _describe_kept_save(held)


def _describe_kept_save(held: Remote | None) -> str:
    if not (held and (ended := held.ending) and ended.is_released and (save := ended.save)):
        return ""
    return (
        f" On a new slice of this name, %tpu_load {save.name} brings back its last save"
        f"{'' if save.why in ('named', 'asked') else ', for 7 days'}."
    )


def release_by_name(name: str, preferred_target: str, force: bool) -> str:
    """As `release_on`, on the preferred cluster or else wherever this user holds that name."""
    targets = [record.target for record in registry.all_records() if record.name == name]
    if preferred_target in targets or not targets:
        targets = [preferred_target]
    if len(targets) > 1:
        raise ClusterError(
            f"You hold a slice named {name} on {' and on '.join(targets)}.",
            "Choose the cluster first.",
        )
    with connect(targets[0]) as cluster:
        return release_on(cluster, name, force)
