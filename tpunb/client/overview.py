"""Who holds what, as plain text for a terminal or a notebook."""

from __future__ import annotations

from tpunb.client.cluster import Cluster, Holding
from tpunb.client.slice import Slice
from tpunb.units import format_bytes, format_duration, plural


def describe_slice(held: Slice) -> str:
    shape, count = held.shape, held.slices
    sizes = [plural(len(held.hosts), "host"), plural(count * shape.chips, "chip")]
    if held.emulated:
        sizes.append(f"emulated by {plural(count * shape.devices, 'CPU device')}")
    else:
        sizes += [
            plural(count * shape.devices, "device"),
            f"{format_bytes(count * shape.hbm_gib << 30)} HBM",
        ]
    idle = format_duration(held.status().idle_limit_s)
    return (
        f"{held.size} is ready on {held.cluster_name}: {', '.join(sizes)}.\n"
        f"It is held as {held.name} until %tpu_release, or {idle} idle."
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
    named = {f"held by {holding.job.holder}" for holding in holdings}
    lines += [f"    {s.name} is {s.state}" for s in slices if not s.free and s.state not in named]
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
