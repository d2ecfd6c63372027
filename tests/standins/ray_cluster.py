"""Stands in for KubeRay: a Ray cluster that tpunb did not start, labelled by Ray's own detection.

Usage: ray_cluster.py FOLDER PORT HOSTS_JSON. It runs until its standard input closes.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from ray.cluster_utils import Cluster

folder, port, hosts = sys.argv[1:]
Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks metadata servers
os.environ["HOME"] = folder
cluster = Cluster(shutdown_at_exit=False)
cluster.add_node(
    num_cpus=0,
    resources={"TPU": 0},
    include_dashboard=True,
    dashboard_host="127.0.0.1",
    dashboard_port=int(port),
    dashboard_agent_listen_port=0,
)
for number, host in enumerate(json.loads(hosts)):
    assert {"TPU_NAME", "TPU_WORKER_ID", "TPU_ACCELERATOR_TYPE", "TPU_TOPOLOGY"} <= host[
        "env"
    ].keys()
    with mock.patch.dict(os.environ, host["env"]):
        cluster.add_node(
            num_cpus=0, resources={"TPU": host["tpus"]}, runtime_env_dir_name=f"resources-{number}"
        )
print("ready", flush=True)
sys.stdin.read()
