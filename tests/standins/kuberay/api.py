"""The API server, as its administrator. KUBE_FOLDER holds its address and certificate."""

import os
from pathlib import Path

import requests

FOLDER = Path(os.environ["KUBE_FOLDER"])
SERVER = (FOLDER / "server").read_text()
CORE = "/api/v1/namespaces/ml"
CLUSTER = "/apis/ray.io/v1/namespaces/ml/rayclusters/ray"


def call(method, path, body=None):
    """None if the object has gone meanwhile."""
    content = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": "Bearer admin-token", "Content-Type": content}
    answer = requests.request(
        method, SERVER + path, json=body, headers=headers, verify=FOLDER / "tls.crt"
    )
    assert answer.ok or answer.status_code == 404, answer.text
    return answer.json() if answer.ok else None


def worker_pods():
    return call("GET", f"{CORE}/pods?labelSelector=ray.io/node-type=worker")["items"]
