"""Stands in for GKE's metadata server and for Cloud Storage, on loopback."""

import contextlib
import http.server
import json
import threading
from urllib.parse import parse_qs, unquote, urlsplit

_TOKEN = "workload-identity-token"


class Storage(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.writable, self.objects, self.written = set(), set(), []
        address = f"127.0.0.1:{self.server_port}"
        # With these, Google's libraries come here and go nowhere else.
        self.env = dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], address)
        self.env["STORAGE_EMULATOR_HOST"] = f"http://{address}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if self.headers["Metadata-Flavor"] != "Google":
            self._refuse(403, "Missing Metadata-Flavor:Google header.")
        elif path.endswith("/token"):
            self._answer(200, {"access_token": _TOKEN, "expires_in": 3600})
        elif "service-accounts" in path:
            self._answer(200, {"email": "project.svc.id.goog", "scopes": []})
        else:
            self._answer(200, "googleapis.com" if "universe" in path else "project")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        url = urlsplit(self.path)
        bucket = url.path.removeprefix("/upload/storage/v1/b/").removesuffix("/o")
        if self._may_write(bucket):
            [name] = parse_qs(url.query)["name"]
            self.server.objects.add((bucket, name))
            self.server.written.append(f"gs://{bucket}/{name}")
            self._answer(200, {"name": name})

    def do_DELETE(self):
        bucket, _, name = self.path.removeprefix("/storage/v1/b/").split("/")
        if self._may_write(bucket):
            self.server.objects.remove((bucket, unquote(name)))
            self._answer(204, "")

    def _may_write(self, bucket):
        if self.headers["Authorization"] == f"Bearer {_TOKEN}" and bucket in self.server.writable:
            return True
        self._refuse(403, "Caller does not have storage.objects.create access to the object.")
        return False

    def _refuse(self, status, message):
        self._answer(status, {"error": {"code": status, "message": message}})

    def _answer(self, status, body):
        is_text = isinstance(body, str)
        self.send_response(status)
        self.send_header("Metadata-Flavor", "Google")
        self.send_header("Content-Type", "text/plain" if is_text else "application/json")
        self.end_headers()
        self.wfile.write((body if is_text else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def cloud_storage():
    with Storage() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()
