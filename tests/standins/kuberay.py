"""Stands in for the kubelet, the KubeRay operator and its TPU webhook. Pods are real Ray nodes.

Usage: kuberay.py FOLDER DASHBOARD_PORT. It serves the RayCluster ml/ray until its input closes.
A group on Spot VMs never gets nodes. SIGUSR1 cuts every port-forward.
"""

import asyncio
import base64
import contextlib
import itertools
import os
import signal
import socket
import ssl
import sys
import threading
import time
from pathlib import Path

import requests
from aiohttp import web

from tpunb import parse_shape
from tpunb.clusters.emulator.nodes import Nodes

folder, dashboard_port = Path(sys.argv[1]), int(sys.argv[2])
SERVER = (folder / "server").read_text()
CORE = "/api/v1/namespaces/ml"
CLUSTER = "/apis/ray.io/v1/namespaces/ml/rayclusters/ray"


def call(method, path, body=None):
    content = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": "Bearer admin-token", "Content-Type": content}
    answer = requests.request(
        method, SERVER + path, json=body, headers=headers, verify=folder / "tls.crt"
    )
    assert answer.ok, answer.text
    return answer.json()


async def kubelet(listener):
    forwards = set()

    async def forward(request):
        port = int(request.query["port"])
        ws = web.WebSocketResponse(protocols=["v4.channel.k8s.io"], compress=False)
        await ws.prepare(request)
        forwards.add(request.transport)
        for channel in (0, 1):
            await ws.send_bytes(bytes([channel]) + port.to_bytes(2, "little"))
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 18)
        except OSError:
            await ws.send_bytes(b"\x01connection refused")
            return ws

        async def down():
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(1 << 18):
                    await ws.send_bytes(b"\0" + data)
            await ws.close()

        task = asyncio.create_task(down())
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            async for message in ws:
                writer.write(message.data[1:])
                await writer.drain()
        task.cancel()
        return ws

    app = web.Application()
    app.router.add_route("*", "/portForward/{namespace}/{pod}", forward)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    runner = web.AppRunner(app)
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls).start()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, lambda: [transport.abort() for transport in forwards])
    await asyncio.to_thread(sys.stdin.read)


def make_pod(name, labels, env, node):
    container = {
        "name": "ray",
        "image": "ray",
        "env": [{"name": n, "value": v} for n, v in env.items()],
    }
    metadata = {"name": name, "labels": {"ray.io/cluster": "ray", **labels}}
    call(
        "POST",
        f"{CORE}/pods",
        {"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}},
    )


def make_slice(group, number):
    selector, name = group["template"]["spec"]["nodeSelector"], f"{group['groupName']}-{number}"
    shape = parse_shape(
        selector["cloud.google.com/gke-tpu-topology"],
        selector["cloud.google.com/gke-tpu-accelerator"],
    )
    has_nodes = "cloud.google.com/gke-spot" not in selector
    labels = {
        "ray.io/node-type": "worker",
        "ray.io/group": group["groupName"],
        "ray.io/worker-group-replica-name": name,
    }
    pods = {f"{name}-{worker}": None for worker in range(group["numOfHosts"])}
    for worker, pod in enumerate(pods):
        env = {
            "TPU_NAME": name,
            "TPU_WORKER_ID": str(worker),
            "TPU_DEVICE_PLUGIN_ADDR": "127.0.0.1:2112",
        }
        make_pod(pod, labels, env, "node" if has_nodes else None)
    for worker, pod in enumerate(pods):
        if has_nodes:  # one after another, as real hosts arrive
            [pods[pod]] = nodes.add_hosts(shape, name, [worker])
            call(
                "PATCH",
                f"{CORE}/pods/{pod}/status",
                {"status": {"conditions": [{"type": "Ready", "status": "True"}]}},
            )
        else:
            subject = {"kind": "Pod", "name": pod, "namespace": "ml"}
            message = "Node scale up in zones z failed: GCE out of resources."
            call(
                "POST",
                f"{CORE}/events",
                {
                    "metadata": {"name": pod},
                    "involvedObject": subject,
                    "reason": "FailedScaleUp",
                    "message": message,
                },
            )
    return pods


def remove_slice(pods):
    for pod, node in pods.items():
        call("DELETE", f"{CORE}/pods/{pod}?gracePeriodSeconds=0")
        if node:
            nodes.remove(node)


def operator():
    slices, numbers = {}, itertools.count()
    while True:
        spec = call("GET", CLUSTER)["spec"]
        for group in spec["workerGroupSpecs"]:
            own = slices.setdefault(group["groupName"], [])
            named = set(group.get("scaleStrategy", {}).get("workersToDelete", []))
            doomed = [pods for pods in own if named & pods.keys()]
            if (
                not doomed
                and len(own) > group["replicas"]
                and not spec.get("enableInTreeAutoscaling")
            ):
                doomed = own[:1]  # any slice, so take the one most likely to be held
            for pods in doomed:
                own.remove(pods)
                remove_slice(pods)
            if len(own) < group["replicas"]:
                own.append(make_slice(group, next(numbers)))
        time.sleep(0.2)


listener = socket.create_server(("127.0.0.1", 0))
node_status = {
    "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
    "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.getsockname()[1]}},
}
call("POST", "/api/v1/nodes", {"metadata": {"name": "node"}, "status": node_status})
token = base64.b64encode(os.environ["RAY_AUTH_TOKEN"].encode()).decode()
call("POST", f"{CORE}/secrets", {"metadata": {"name": "ray"}, "data": {"auth_token": token}})
nodes = Nodes(folder, dashboard_port)
make_pod("ray-head", {"ray.io/node-type": "head"}, {}, "node")
ready = {
    "type": "HeadPodReady",
    "status": "True",
    "reason": "Ready",
    "message": "",
    "lastTransitionTime": "2026-01-01T00:00:00Z",
}
call(
    "PATCH",
    f"{CLUSTER}/status",
    {"status": {"head": {"podName": "ray-head", "podIP": "127.0.0.1"}, "conditions": [ready]}},
)
threading.Thread(target=operator, daemon=True).start()
print("ready", flush=True)
asyncio.run(kubelet(listener))
