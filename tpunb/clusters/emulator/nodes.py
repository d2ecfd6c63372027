"""The emulator's Ray nodes. Every use of Ray's test cluster, which is no stable API, is here."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any
from unittest import mock

from ray.cluster_utils import Cluster

from tpunb.hardware.shapes import Shape

_ATTEMPTS = 3
_OBJECT_STORE_BYTES = 256 << 20
_SYSTEM_CONFIG = {
    # Every worker here has a runtime env, so a prestarted one would only take memory and time.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Every raylet would watch the one machine's memory, and kill for what other programs use.
    "memory_monitor_refresh_ms": 0,
}


class Nodes:
    def __init__(self, folder: Path, dashboard_port: int) -> None:
        self._cluster = Cluster(shutdown_at_exit=False)
        # Without this file in its HOME, the head probes three clouds' metadata servers.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.dict(os.environ, HOME=str(folder)):
            self.head = self._cluster.add_node(
                num_cpus=4,
                resources={"TPU": 0},  # even on a machine that has chips
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=True,
                dashboard_host="127.0.0.1",
                dashboard_port=dashboard_port,
                dashboard_agent_listen_port=0,
                include_log_monitor=False,
                no_monitor=True,
                _system_config=_SYSTEM_CONFIG,
            )

    def add_host(self, shape: Shape, slice_name: str, worker_id: int) -> Any:
        # Ray labels the node from these, as on GKE. It asks a metadata server for any that is unset.
        identity = {
            "TPU_NAME": slice_name,
            "TPU_WORKER_ID": str(worker_id),
            "TPU_ACCELERATOR_TYPE": shape.ray_pod_type,
            "TPU_TOPOLOGY": shape.topology,
        }
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                with mock.patch.dict(os.environ, identity):
                    return self._cluster.add_node(
                        num_cpus=2,
                        resources={"TPU": shape.chips_per_host},
                        object_store_memory=_OBJECT_STORE_BYTES,
                    )
            except Exception:  # under load, a raylet gives up on its slow agent
                if not attempts_left:
                    raise

    def remove(self, node: Any) -> None:
        self._cluster.remove_node(node, allow_graceful=True)

    @staticmethod
    def is_alive(node: Any) -> bool:
        return bool(node.remaining_processes_alive())
