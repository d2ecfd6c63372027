"""Ray's real autoscaler, as KubeRay's sidecar runs it, with an hour's wait shortened to 5 s."""

import os
import subprocess
import sys
import time

from tests.standins.kuberay.api import CLUSTER, FOLDER, SERVER, call

_WAIT = "RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S"


def keep_running(gcs_address):
    """While the RayCluster asks for one."""
    process = None
    while True:
        spec = call("GET", CLUSTER)["spec"]
        if spec.get("enableInTreeAutoscaling") and not process:
            process = _start(gcs_address, spec["autoscalerOptions"].get("env", []))
        elif process and not spec.get("enableInTreeAutoscaling"):
            process.kill()
            process = process.wait() and None
        time.sleep(0.5)


def _start(gcs_address, variables):
    env = {entry["name"]: entry["value"] for entry in variables}
    host, _, port = SERVER.rpartition(":")
    env.update(
        {_WAIT: str(int(env.get(_WAIT, 3600)) // 720)},
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        KUBERNETES_SERVICE_HOST=host.removeprefix("https://"),
        KUBERNETES_SERVICE_PORT_HTTPS=port,
    )
    with (FOLDER / "autoscaler.log").open("a") as log:
        command = [sys.executable, "-m", __name__, gcs_address]
        return subprocess.Popen(command, env={**os.environ, **env}, stdout=log, stderr=log)


if __name__ == "__main__":
    from ray.autoscaler._private.kuberay import node_provider
    from ray.autoscaler._private.kuberay.run_autoscaler import run_kuberay_autoscaler

    (FOLDER / "token").write_text("admin-token")
    node_provider.IN_CLUSTER_TOKEN_PATH = str(FOLDER / "token")
    node_provider.IN_CLUSTER_CA_CERT_PATH = str(FOLDER / "tls.crt")
    run_kuberay_autoscaler("ray", "ml", sys.argv[1])
