"""Stand in for libtpu's gRPC service and GKE's device plugin, in their real formats."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as service


@contextlib.contextmanager
def runtime_server(values, hung=False):
    """`values` is by runtime metric name, then by device id. Yields the port."""
    released = threading.Event()

    class Runtime(service.RuntimeMetricServiceServicer):
        def GetRuntimeMetric(self, request, context):
            if hung:
                released.wait()
            if request.metric_name not in values:
                context.abort(grpc.StatusCode.NOT_FOUND, request.metric_name)
            answer = messages.MetricResponse()
            answer.metric.name = request.metric_name
            for device_id, value in values[request.metric_name].items():
                entry = answer.metric.metrics.add()
                entry.attribute.key, entry.attribute.value.int_attr = "device-id", device_id
                setattr(entry.gauge, "as_int" if isinstance(value, int) else "as_double", value)
            return answer

    with ThreadPoolExecutor(16) as pool:
        server = grpc.server(pool)
        service.add_RuntimeMetricServiceServicer_to_server(Runtime(), server)
        port = server.add_secure_port("127.0.0.1:0", grpc.local_server_credentials())
        server.start()
        try:
            yield port
        finally:
            released.set()
            server.stop(0).wait()


def plugin_page(gauges, pods=("worker-0",)):
    """`gauges` is by gauge name, then by accelerator number. Each later pod's values are 1 more."""
    registry = CollectorRegistry()
    for name, values in gauges.items():
        for_node = name.endswith("_node")
        labels = ["accelerator_id", "make", "model", "tpu_topology"]
        gauge = Gauge(
            name,
            name,
            labels + ([] if for_node else ["namespace", "pod", "container"]),
            registry=registry,
        )
        for extra, pod in enumerate(pods):
            for number, value in values.items():
                owner = [] if for_node else ["ml", pod, "ray-worker"]
                gauge.labels(f"4711-{number}", "cloud-tpu", "tpu-v6e-slice", "4x4", *owner).set(
                    value + extra
                )
    return generate_latest(registry)


@contextlib.contextmanager
def plugin_server(page):
    """Yields its address."""

    class Plugin(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Plugin) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
