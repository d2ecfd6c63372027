"""libtpu's own gRPC service, through tpu-info's stubs. Its helpers have no deadline."""

from __future__ import annotations

import asyncio
from typing import Any

from tpunb.host.metrics.source import HostChips, Source, Unavailable
from tpunb.protocol.metrics import BANDWIDTH, DUTY_CYCLE, HBM_TOTAL, HBM_USED, Reading

_RUNTIME_NAMES = {
    DUTY_CYCLE.name: "tpu.runtime.tensorcore.dutycycle.percent",
    BANDWIDTH.name: "tpu.runtime.hbm.utilization.percent",
    HBM_USED.name: "tpu.runtime.hbm.memory.usage.bytes",
    HBM_TOTAL.name: "tpu.runtime.hbm.memory.total.bytes",
}
# The runtime comes and goes with the kernel, so gRPC's two minutes of backoff are too long.
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 2000)]


class RuntimeSource(Source):
    metrics = tuple(_RUNTIME_NAMES)

    def __init__(self, chips: HostChips, port: str) -> None:
        self.name = f"libtpu on port {port}"
        self._chips, self._address = chips, f"localhost:{port}"
        self._channel: Any = None

    async def read(self) -> Reading:
        try:
            import grpc
            from tpu_info.proto import tpu_metric_service_pb2 as messages
            from tpu_info.proto import tpu_metric_service_pb2_grpc as service
        except ImportError:
            raise Unavailable("tpu-info is not installed on the host") from None
        self._channel = self._channel or grpc.aio.insecure_channel(self._address, _CHANNEL_OPTIONS)
        stub = service.RuntimeMetricServiceStub(self._channel)

        async def read_one(metric: str) -> list[float] | str:
            request = messages.MetricRequest(metric_name=_RUNTIME_NAMES[metric])
            try:
                answer = await stub.GetRuntimeMetric(request)
            except grpc.aio.AioRpcError as error:
                down = error.code() == grpc.StatusCode.UNAVAILABLE
                return "not listening" if down else f"answered {error.code().name}"
            by_id = {
                entry.attribute.value.int_attr: float(getattr(entry.gauge, kind))
                for entry in answer.metric.metrics
                if (kind := entry.gauge.WhichOneof("value")) in ("as_double", "as_int")
            }
            return self._chips.per_chip(metric, by_id)

        values = await asyncio.gather(*map(read_one, self.metrics))
        return dict(zip(self.metrics, values, strict=True))

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()
