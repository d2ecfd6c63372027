"""GKE's TPU device plugin, scraped directly: Ray's copy turns a missing value into 0."""

from __future__ import annotations

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tpunb.host.metrics.source import HostChips, Source, Unavailable
from tpunb.protocol.metrics import BANDWIDTH, DUTY_CYCLE, HBM_TOTAL, HBM_USED, TENSORCORE, Reading

_GAUGES = {
    DUTY_CYCLE.name: "duty_cycle",
    TENSORCORE.name: "tensorcore_utilization",
    BANDWIDTH.name: "memory_bandwidth_utilization",
    HBM_USED.name: "memory_used",
    HBM_TOTAL.name: "memory_total",
}


class PluginSource(Source):
    name = "the device plugin"
    metrics = tuple(_GAUGES)
    period_s = 10.0  # as often as it refreshes

    def __init__(self, chips: HostChips, address: str | None, pod: str | None) -> None:
        self._chips, self._address, self._pod = chips, address, pod

    async def read(self) -> Reading:
        if not self._address:
            raise Unavailable("TPU_DEVICE_PLUGIN_ADDR is not set (KubeRay's TPU webhook sets it)")
        try:
            url = f"http://{self._address}/metrics"
            async with aiohttp.request("GET", url, raise_for_status=True) as response:
                text = await response.text()
        except aiohttp.ClientResponseError as error:
            raise Unavailable(f"answered {error.status}") from None
        except aiohttp.ClientError:
            raise Unavailable(f"not reachable at {self._address}") from None
        return read_gauges(text, self._chips, self._pod)


def read_gauges(text: str, chips: HostChips, pod: str | None) -> Reading:
    series: dict[str, dict[str | None, dict[int, float]]] = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            number = sample.labels.get("accelerator_id", "").rpartition("-")[2]
            if number.isdecimal():
                by_pod = series.setdefault(sample.name, {})
                by_pod.setdefault(sample.labels.get("pod"), {})[int(number)] = sample.value

    def own(gauge: str) -> dict[int, float]:
        by_pod = series.get(gauge, {})
        return next(iter(by_pod.values())) if len(by_pod) == 1 else by_pod.get(pod, {})

    return {
        metric: chips.per_chip(metric, own(gauge) or own(f"{gauge}_node"))
        for metric, gauge in _GAUGES.items()
    }
