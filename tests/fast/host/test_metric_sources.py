"""A real host's sources, against loopback servers that tpu-info's own client also reads."""

import asyncio
import sys

import pytest
from tpu_info import device, metrics

from tests.helpers import free_port
from tests.standins.metric_servers import plugin_page, plugin_server, runtime_server
from tpunb.host.metrics.plugin import read_gauges
from tpunb.host.metrics.sampler import Sampler, tpu_sources
from tpunb.host.metrics.source import HostChips

V6E, V7X = HostChips(4, 1), HostChips(4, 2)
DUTY = "tpu.runtime.tensorcore.dutycycle.percent"
BANDWIDTH = "tpu.runtime.hbm.utilization.percent"
USED, TOTAL = "tpu.runtime.hbm.memory.usage.bytes", "tpu.runtime.hbm.memory.total.bytes"
PLUGIN = {
    "tensorcore_utilization": {0: 1.0, 1: 2.0, 2: 3.0, 3: 4.0},
    "duty_cycle": {15: 8.0, 10: 5.0, 14: 7.0, 11: 6.0},
}


def runtime_values(ids):
    return {
        DUTY: {n: float(n) for n in ids},
        BANDWIDTH: {n: n / 2 for n in ids},
        USED: {n: n << 30 for n in ids},
        TOTAL: dict.fromkeys(ids, 32 << 30),
    }


def sample(chips, port, plugin=None, until=lambda reading: "not read yet" not in str(reading)):
    async def poll():
        env = {"TPU_RUNTIME_METRICS_PORTS": f"{port},1,2", "TPU_DEVICE_PLUGIN_ADDR": plugin}
        sampler = Sampler(tpu_sources(chips, env))
        await asyncio.sleep(0)
        while not (sampler.sample()["duty_cycle"] and until(sampler.sample())):
            await asyncio.sleep(0.01)
        await sampler.close()
        return sampler.sample()

    return asyncio.run(poll())


def test_shuffled_global_ids_come_out_as_tpu_info_reads_them():
    with runtime_server(runtime_values([15, 10, 14, 11])) as port:
        reading = sample(V6E, port, until=lambda r: isinstance(r["hbm_used"], list))
        theirs = metrics.get_chip_usage_new(device.TpuChip.V6E, f"localhost:{port}")
    assert reading["duty_cycle"] == [usage.duty_cycle_pct for usage in theirs] == [10, 11, 14, 15]
    assert reading["hbm_used"] == [usage.memory_usage for usage in theirs]
    assert reading["hbm_total"] == [usage.total_memory for usage in theirs]
    assert reading["bandwidth_utilization"] == [5, 5.5, 7, 7.5]
    assert "TPU_DEVICE_PLUGIN_ADDR is not set" in reading["tensorcore_utilization"]


def test_two_devices_make_one_v7x_chip():
    with runtime_server(runtime_values([23, 16, 21, 18, 17, 22, 19, 20])) as port:
        reading = sample(V7X, port)
        theirs = metrics.get_chip_usage_new(device.TpuChip.V7X, f"localhost:{port}")
    used = [usage.memory_usage for usage in theirs]
    assert reading["hbm_used"] == [a + b for a, b in zip(used[::2], used[1::2], strict=True)]
    assert reading["duty_cycle"] == [16.5, 18.5, 20.5, 22.5]


def test_a_wrong_count_is_a_gap_in_that_metric_alone():
    values = {**runtime_values(range(4)), DUTY: {0: 1.0, 1: 1.0, 2: 1.0}}
    del values[BANDWIDTH]
    with runtime_server(values) as port:
        reading = sample(V6E, port)
    assert f"libtpu on port {port}: 3 values for 4 chips" in reading["duty_cycle"]
    assert "answered NOT_FOUND" in reading["bandwidth_utilization"]
    assert reading["hbm_total"] == [32 << 30] * 4


def test_the_runtime_comes_first_and_the_plugin_adds_to_it():
    with (
        runtime_server(runtime_values(range(4))) as port,
        plugin_server(plugin_page(PLUGIN)) as plugin,
    ):
        reading = sample(
            V6E, port, plugin, until=lambda r: all(isinstance(v, list) for v in r.values())
        )
    assert (reading["duty_cycle"], reading["tensorcore_utilization"]) == (
        [0, 1, 2, 3],
        [1, 2, 3, 4],
    )


def test_a_dead_port_falls_back_to_the_plugin():
    with plugin_server(plugin_page(PLUGIN)) as plugin:
        reading = sample(V6E, free_port(), plugin)
    assert reading["duty_cycle"] == [5, 6, 7, 8]
    assert "not listening; the device plugin: not reported" in reading["hbm_used"]


def test_a_hung_server_holds_up_no_other_source():
    with runtime_server({}, hung=True) as port, plugin_server(plugin_page(PLUGIN)) as plugin:
        early = sample(V6E, port, plugin, until=lambda r: isinstance(r["duty_cycle"], list))
        late = sample(V6E, port, f"127.0.0.1:{free_port()}")
    assert early["duty_cycle"] == [5, 6, 7, 8] and "not read yet" in early["hbm_used"]
    assert "no answer in 2 s; the device plugin: not reachable" in late["duty_cycle"]


def test_a_missing_tpu_info_is_a_gap(monkeypatch):
    monkeypatch.setitem(sys.modules, "tpu_info.proto", None)
    assert "tpu-info is not installed" in sample(V6E, free_port())["duty_cycle"]


@pytest.mark.parametrize(
    ("gauge", "pods", "expected"),
    [
        ("memory_used", ["other", "mine"], [2, 3]),
        ("memory_used", ["renamed"], [1, 2]),
        ("memory_used", ["one", "two"], "not reported"),
        ("memory_used_node", ["any"], [1, 2]),
    ],
)
def test_the_plugins_series_for_this_pod_are_taken(gauge, pods, expected):
    page = plugin_page({gauge: {10: 2, 9: 1}}, pods).decode()
    assert read_gauges(page, HostChips(2, 1), "mine")["hbm_used"] == expected
