"""Large slices, with simulated hosts behind the real driver logic and the real views."""

import json
import random
import time
import tracemalloc

import harness  # noqa: F401

from tests.browser import chromium
from tests.simulated.clock import run_in_virtual_time
from tests.simulated.held import held_slice
from tests.simulated.infos import host_infos
from tpunb import parse_shape
from tpunb.driver.metrics.history import History
from tpunb.driver.metrics.recorder import Recorder
from tpunb.protocol import messages as m
from tpunb.protocol import wire
from tpunb.widgets import assets
from tpunb.widgets.monitor_data import delta_data
from tpunb.widgets.picker_data import catalog_data


async def cost_of_a_cell(shape, cells=50):
    async with held_slice(shape) as held:
        started = time.process_time()
        for _ in range(cells):
            await held.run("print step")
        output = next(event.body for event in held.events if isinstance(event.body, m.Output))
        print(
            f"{len(held.machines)} hosts: {1000 * (time.process_time() - started) / cells:.2f} ms "
            f"and {len(wire.encode(output))} B of output for a printed line"
        )


def monitor_traffic():
    recorder = Recorder(host_infos(parse_shape("16x16 v6e")))
    names = (
        "duty_cycle",
        "tensorcore_utilization",
        "bandwidth_utilization",
        "hbm_used",
        "hbm_total",
    )
    recorder.add(
        [{name: [random.random() for _ in range(4)] for name in names} for _ in range(64)], 1
    )
    status = m.Status(state="ready", held_s=0, idle_limit_s=1, idle_left_s=1, hosts=[])
    report = recorder.report(m.GetMetrics(), status)
    print(
        f"256 chips: {len(wire.encode(report)) / 1000:.1f} kB/s to the notebook, "
        f"{len(json.dumps(delta_data(report))) / 1000:.1f} kB/s to the browser"
    )


def history_size():
    history, row = History(6 * 256), [1.0] * (6 * 256)
    for second in range(86400):
        history.add(second, row)
    frames = [*history.recent, *history._means]
    tracemalloc.start()
    copy = [type(frame)(frame.time + 0.5, frame.values[:]) for frame in frames]
    print(
        f"A day of 256 chips: {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB in "
        f"{len(copy)} frames"
    )
    tracemalloc.stop()


def picker_drawing():
    with chromium() as browser:
        page = browser.new_page()
        page.add_style_tag(content=assets.styles())
        page.add_script_tag(
            type="module",
            content=assets.module("picker.js") + "\nwindow.createPicker = createPicker;",
        )
        page.wait_for_function("!!window.createPicker")
        script = """async catalog => {
            const picker = createPicker(catalog, {});
            document.body.append(picker.node);
            picker.update({ cluster: { name: "", offers: [] } });
            document.querySelector('[data-key="v5p"]').click();
            const started = performance.now();
            document.querySelector('[data-key="16x16x16"]').click();
            document.querySelector(".tpunb-topology").toDataURL();
            return performance.now() - started;
        }"""
        print(f"The picker draws 4,096 chips in {page.evaluate(script, catalog_data()):.0f} ms")


if __name__ == "__main__":
    for shape in ("4x4 v6e", "8x8 v6e", "16x16 v6e", "8x8x16 v5p"):
        run_in_virtual_time(cost_of_a_cell(shape))
    monitor_traffic()
    history_size()
    picker_drawing()
