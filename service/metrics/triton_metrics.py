"""Exports the counters under the names and units of Triton Inference Server, for its dashboards."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.metrics_core import GaugeMetricFamily, Metric, UnknownMetricFamily

from gpu.graph.tensors import Array
from service.ipc import counters
from service.ipc.counters import OUTCOMES
from service.metrics.series import MODEL
from service.protocol.errors import Outcome

# These are typed "unknown", since a counter's name would get "_total" at its end.
COUNTS: dict[str, tuple[str, Callable[[Array], float]]] = {
    "nv_inference_request_success": ("Requests answered", lambda totals: totals[OUTCOMES["ok"]]),
    "nv_inference_count": ("Rows run", counters.BATCH_SIZE.total),
    "nv_inference_exec_count": ("Batches run", counters.BATCH_SIZE.count),
    "nv_inference_request_duration_us": ("Time to answer", lambda t: 1e6 * counters.REQUEST_SECONDS.total(t)),
    "nv_inference_queue_duration_us": ("Time in the queue", lambda t: 1e6 * counters.QUEUE_SECONDS.total(t)),
    "nv_inference_compute_infer_duration_us": ("Time in batches", lambda t: 1e6 * t[counters.CALLER_SECONDS]),
    "nv_inference_compute_input_duration_us": ("0: copies count as part of the batch", lambda _: 0),
    "nv_inference_compute_output_duration_us": ("0: copies count as part of the batch", lambda _: 0),
}
_REASONS: dict[str, Outcome] = {
    "REJECTED": "rejected",
    "CANCELED": "cancelled",
    "BACKEND": "failed",
    "OTHER": "invalid",
}
GPU_READINGS = {
    "nv_gpu_utilization": "utilization_ratio",
    "nv_gpu_memory_total_bytes": "memory_total_bytes",
    "nv_gpu_memory_used_bytes": "memory_used_bytes",
    "nv_gpu_power_usage": "power_watts",
    "nv_gpu_power_limit": "power_limit_watts",
}


def families(
    models: Mapping[tuple[str, str], Array], readings: Mapping[str, Mapping[str, float]]
) -> Iterator[Metric]:
    """Yields Triton's metrics, from each model's totals and the NVML `readings` by GPU UUID."""
    for name, (meaning, count) in COUNTS.items():
        family = UnknownMetricFamily(name, meaning, labels=MODEL)
        for model, totals in models.items():
            family.add_metric(model, count(totals))
        yield family
    failures = UnknownMetricFamily(
        "nv_inference_request_failure", "Requests that failed", labels=(*MODEL, "reason")
    )
    pending = GaugeMetricFamily(
        "nv_inference_pending_request_count", "Requests not yet answered", labels=MODEL
    )
    for model, totals in models.items():
        pending.add_metric(model, totals[counters.WAITING])
        for reason, outcome in _REASONS.items():
            failures.add_metric((*model, reason), totals[OUTCOMES[outcome]])
    yield from (failures, pending)
    for name, own in GPU_READINGS.items():
        gauge = GaugeMetricFamily(name, f"As convserve_gpu_{own}", labels=["gpu_uuid"])
        for uuid in (uuid for uuid, values in readings.items() if own in values):
            gauge.add_metric([f"GPU-{uuid}"], readings[uuid][own])
        yield gauge
