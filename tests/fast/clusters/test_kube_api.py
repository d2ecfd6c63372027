import http.server
import threading
import types

import pytest
from kubernetes import client

from tpunb.clusters.kuberay.access.kube_api import RAYCLUSTERS, KubeApi


@pytest.mark.parametrize("verb", ["get", "create"])
def test_a_busy_api_server_is_asked_again(verb):
    statuses = [200, 429, 429]

    class Busy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(statuses.pop())
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"kind": "RayCluster"}')

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        configuration = client.Configuration(f"http://127.0.0.1:{server.server_port}")
        kube = KubeApi(types.SimpleNamespace(configuration=configuration, headers=dict))
        answer = getattr(kube, verb)(RAYCLUSTERS, "ml", "ray" if verb == "get" else {})
        server.shutdown()
    assert (answer, statuses) == ({"kind": "RayCluster"}, [])
