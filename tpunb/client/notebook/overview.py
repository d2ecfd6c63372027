"""Who holds what, as plain text for a terminal or a notebook."""

from __future__ import annotations

from tpunb._util.units import format_bytes, format_duration, plural
from tpunb.client.cluster import Cluster, Holding
from tpunb.client.slice import Slice

_RESTART = "It runs no cell until %tpu_restart."
_STATES = {
    "reserving": ("is being reserved", ""),
    "ready": ("is ready", ""),
    "running": ("is busy", ""),
    "restarting": ("is restarting", "Cells wait until that is over."),
    "host lost": ("has lost a host", _RESTART),
    "halted": ("has a halted core", _RESTART),
    "out of step": ("is out of step", _RESTART),
    "unresponsive": ("has a host that does not answer", "%tpu_stacks shows which."),
    "stuck": ("is stuck in a stopped cell", "%tpu_stacks shows where."),
}


def describe_slice(held: Slice) -> str:
    shape, count, status = held.shape, held.slices, held.status()
    sizes = [plural(len(held.hosts), "host"), plural(count * shape.chips, "chip")]
    if held.emulated:
        sizes.append(f"emulated by {plural(count * shape.devices, 'CPU device')}")
    else:
        sizes += [
            plural(count * shape.devices, "device"),
            f"{format_bytes(count * shape.hbm_gib << 30)} HBM",
        ]
    idle, (state, advice) = format_duration(status.idle_limit_s), _STATES[status.state]
    return (
        f"{held.size} {state} on {held.cluster_name}: {', '.join(sizes)}. {advice}".rstrip()
        + f"\nIt is held as {held.name} until %tpu_release, or {idle} idle."
        + (f"\nWarning: {held.caveat}" if held.caveat else "")
    )


def describe_cluster(cluster: Cluster, current: Slice | None = None) -> str:
    cluster.shrink()
    slices, holdings, is_local = cluster.slices(), cluster.holdings(), cluster.name == "local"
    title = "local (emulated)" if is_local else cluster.name
    offers = [offer for offer in cluster.offers() if offer.live or not is_local]
    if not offers and not holdings:
        return f"{title}: no TPU slices are up."
    lines = [title]
    for offer in offers:
        more = f"; can scale up by {offer.addable:,}" if offer.addable and not is_local else ""
        lines.append(f"  {offer.shape}: {offer.free} of {plural(offer.live, 'slice')} free{more}")
    listed = {holding.job.job_id for holding in holdings}
    others = [s for s in slices if not any(holder.job_id in listed for holder in s.holders)]
    lines += [f"    {s.name} is {s.state}" for s in others if not s.free]
    if holdings:
        rows = [["NAME", "OWNER", "SHAPE", "STATE", "HELD", "IDLE LEFT"]]
        rows += [_row(holding, current) for holding in holdings]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return "\n".join(lines)


def _row(holding: Holding, current: Slice | None) -> list[str]:
    job, status = holding.job, holding.status
    emulated = " (emulated)" if status and any(host.emulated for host in status.hosts) else ""
    return [
        job.name + (" (this notebook)" if current and current.job_id == job.job_id else ""),
        job.owner,
        f"{_times(job.slices)}{job.shape or 'Ray driver'}{emulated}",
        status.state if status else "-",
        format_duration(status.held_s if status else holding.age_s),
        format_duration(status.idle_left_s) if status else "-",
    ]


def _times(count: int) -> str:
    return f"{count} × " if count > 1 else ""
