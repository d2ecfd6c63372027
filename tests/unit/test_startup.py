import dataclasses
import errno
import os

import pytest

from tpunb import ReservationError
from tpunb.driver.seats import packages_to_install
from tpunb.host import chip_files
from tpunb.host.actor import HostFacts
from tpunb.host.startup import DeviceReport, KernelPlan, check_devices, kernel_environment

PLAN = KernelPlan(
    rank=1,
    process_count=2,
    coordinator=("host-a", 1234),
    address="host-b",
    worker_id=1,
    slice_addresses=("host-a", "host-b"),
    slice_index=0,
    slice_count=1,
    local_devices=4,
    devices_per_chip=1,
    hash_seed=7,
)
REPORT = DeviceReport(0, "tpu", 8, [0, 1, 2, 3], [], "0.10.2")


def test_a_tpu_host_without_the_webhook_is_told_of_its_peers():
    env = kernel_environment(PLAN, {"OMP_NUM_THREADS": "1"}, cpus=180)
    assert env["TPU_WORKER_HOSTNAMES"] == "host-a,host-b"
    assert env["TPU_PROCESS_ADDRESSES"] == "host-a:8471,host-b:8471"
    assert (env["JAX_PLATFORMS"], env["OMP_NUM_THREADS"], env["PYTHONHASHSEED"]) == (
        "tpu,cpu",
        "180",
        "7",
    )
    assert "JAX_NUM_CPU_DEVICES" not in env


def test_the_webhooks_settings_stand_but_stale_multislice_ones_go():
    node = {"TPU_WORKER_HOSTNAMES": "w0.svc,w1.svc", "MEGASCALE_NUM_SLICES": "2"}
    env = kernel_environment(PLAN, node, cpus=8)
    assert env["TPU_WORKER_HOSTNAMES"] == "w0.svc,w1.svc"
    assert not {"TPU_PROCESS_ADDRESSES", "MEGASCALE_NUM_SLICES"} & env.keys()


def test_multislice_settings_match_rays():
    from ray.util.tpu import get_tpu_coordinator_env_vars

    plan = dataclasses.replace(PLAN, slice_index=2, slice_count=3)
    env = kernel_environment(plan, {"MEGASCALE_SLICE_ID": "9"}, cpus=8)
    assert get_tpu_coordinator_env_vars("host-a", 3, 2).items() <= env.items()


@pytest.mark.parametrize(
    "fault", [{"platform": "cpu"}, {"device_count": 4}, {"local_device_ids": [0]}]
)
def test_a_tpu_host_must_have_exactly_its_devices(fault):
    check_devices(PLAN, REPORT, emulated=False)
    with pytest.raises(ReservationError, match="not 4 tpu devices and 8"):
        check_devices(PLAN, dataclasses.replace(REPORT, **fault), emulated=False)


def test_only_real_hosts_install_what_they_lack():
    lacking = [HostFacts(False, ["jax", "libtpu"]), HostFacts(False, ["ipykernel"])]
    assert packages_to_install(lacking) == ["ipykernel", "jax[tpu]"]
    with pytest.raises(ReservationError, match="emulated hosts lack jax"):
        packages_to_install([HostFacts(True, ["jax"])])


def test_only_googles_vfio_groups_are_chips(tmp_path):
    (tmp_path / "dev/vfio").mkdir(parents=True)
    for group, vendor in [("0", "0x1ae0"), ("1", "0x10de")]:
        (tmp_path / "dev/vfio" / group).touch()
        device = tmp_path / f"sys/kernel/iommu_groups/{group}/devices/0000:00:04.0"
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
    assert chip_files.tpu_device_files(tmp_path) == [tmp_path / "dev/vfio/0"]


def test_busy_chips_are_waited_for(tmp_path, monkeypatch):
    chip = tmp_path / "0"
    chip.touch()
    real_open, busy = os.open, [errno.EBUSY] * 4

    def open_like_vfio(*arguments):
        if busy:
            raise OSError(busy.pop(), "busy")
        return real_open(*arguments)

    monkeypatch.setattr(chip_files.os, "open", open_like_vfio)
    with pytest.raises(ReservationError, match="still holds"):
        chip_files.wait_until_free([chip], timeout_s=0)
    chip_files.wait_until_free([chip])
    assert not busy
