"""Every metric of convserve's own, defined once. The manual's tables are written from this."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from gpu.device.nvml import READINGS

PREFIX = "convserve"
MODEL = ("model", "version")
_DEVICE = ("device",)
_PLACED = (*MODEL, "device")
_LAYER = (*MODEL, "shape", "layer")
_FAMILIES = {"gauge": GaugeMetricFamily, "counter": CounterMetricFamily, "histogram": HistogramMetricFamily}
# A gauge's or a counter's name and label values, and its value.
Sample = tuple[tuple[str, ...], float]


class Series(NamedTuple):
    """A metric's help text, labels and type."""

    meaning: str
    labels: tuple[str, ...] = ()
    kind: Literal["gauge", "counter", "histogram"] = "gauge"


PLANS = {
    "model_info": Series("Where a model runs, and why there", (*_PLACED, "precision", "reason")),
    "conv_plan_info": Series(
        "A convolution's kernel in a shape of the load; fused layers name the same one",
        (*_LAYER, "provider", "algorithm", "math"),
    ),
    "conv_workspace_bytes": Series("The workspace that a convolution's kernel needs", _LAYER),
    "host_node_info": Series("A node that ONNX Runtime runs, in a model on the GPU", (*MODEL, "node", "op")),
    "host_trips": Series("The trips to the host in one run, at a shape of the load", (*MODEL, "shape")),
    "host_trip_bytes": Series(
        "The bytes that those trips copy, without tensors whose size depends on the data", (*MODEL, "shape")
    ),
    "precision_error": Series(
        "The error against ONNX Runtime at load, also of a precision that failed the check",
        (*MODEL, "precision"),
    ),
    "precision_fallback": Series("1 if it runs in a wider precision because the one asked for failed", MODEL),
    "layer_precision_info": Series(
        "A layer that does not have its model's precision, and why", (*MODEL, "layer", "precision", "reason")
    ),
    "tuning_outdated": Series(
        "1 if the frozen plans were tuned with other kernels or libraries; tune again", _PLACED
    ),
    "rejected_kernels": Series("Candidates that failed the tuner's checks", (*MODEL, "reason")),
}
MEMORY = {
    "workspace_bytes": Series("The workspace that all layers and models share", _DEVICE),
    "activation_bytes": Series("The activation arena that all models share", _DEVICE),
    "weight_bytes": Series("A model's weight arena", _PLACED),
    "memory_predicted_bytes": Series("What all models take, beyond the context and the libraries", _DEVICE),
    "memory_limit_bytes": Series("--memory-limit, if it is set", _DEVICE),
    "memory_given_up": Series("1 if it gave up workspace or buckets to fit that limit", (*MODEL, "what")),
    "max_batch_size": Series("The maximum rows in a batch, after any cut to fit the memory limit", MODEL),
    "device_allocations": Series(
        "Device allocations since the engine started; only a load or a new shape adds any", _DEVICE
    ),
}
PAGING = {
    "weights_resident": Series("1 while a model's weights are on the GPU", _PLACED),
    "weight_page_ins": Series("Times that they came back from the host", _PLACED, "counter"),
    "weight_page_in_seconds": Series(
        "How long it took to map and copy them, without any wait for room", _PLACED, "histogram"
    ),
}
LATER_SHAPES = {
    "cached_shapes": Series("Shapes that came after load, and are planned now", MODEL),
    "shape_plan_seconds": Series("The time to plan such a shape, compiling included", MODEL, "histogram"),
    "shape_evictions": Series(
        "Shapes that left the cache; if it keeps rising, raise --max-shapes", MODEL, "counter"
    ),
    "late_conv_plans": Series(
        "Convolutions planned after load, by kind of kernel", (*MODEL, "provider", "algorithm"), "counter"
    ),
}
L2 = {
    "l2_info": Series("The pinning mode, and the reason for the decision", ("device", "mode", "reason")),
    "l2_pinning_active": Series("1 if the decision is to pin", _DEVICE),
    "l2_requested_bytes": Series("The set-aside that was asked for, also where auto gave it back", _DEVICE),
    "l2_set_aside_bytes": Series(
        "The set-aside, read back from the driver; its default while nothing is pinned", _DEVICE
    ),
    "l2_max_set_aside_bytes": Series("The largest set-aside that the device grants", _DEVICE),
    "l2_window_bytes": Series("The access-policy window, read back from a model's graph", _PLACED),
    "l2_window_persisting_ratio": Series("The share of that window that persists (CUDA's hitRatio)", _PLACED),
    "l2_pinned_bytes": Series(
        "A model's share of the set-aside, for weights and for the shared activations", (*_PLACED, "what")
    ),
    "l2_largest_pinned_batch": Series("The largest batch size that runs pinned", _PLACED),
    "l2_measured_gain_ratio": Series(
        "The share of the time that the best scheme saves with a warm or swept cache; negative for a loss",
        (*_PLACED, "batch", "cache"),
    ),
    "l2_switches": Series("Changes of the set-aside's size, as it follows the traffic", _DEVICE, "counter"),
}
TRAFFIC = {
    "requests": Series("Inference and image requests", (*MODEL, "outcome"), "counter"),
    "request_seconds": Series("From a request's headers to its answer, if that is ok", MODEL, "histogram"),
    "queue_seconds": Series("How long a request waited in the engine", MODEL, "histogram"),
    "compute_seconds": Series("How long a batch took, copies included", MODEL, "histogram"),
    "batch_size": Series("Rows in a batch; a request that must run alone counts as one", MODEL, "histogram"),
    "queue_depth": Series("Requests that are read and not yet answered", MODEL),
    "graph_replays": Series("CUDA graph replays, one for each batch on the GPU", MODEL, "counter"),
    "non_finite_outputs": Series(
        "Answers with NaN or infinity to finite inputs; the log has the first, and each doubling",
        MODEL,
        "counter",
    ),
    "pictures": Series("Images decoded, by the gpu or the cpu", (*MODEL, "decoder"), "counter"),
}
PROCESSES = {
    "ready": Series("1 if the server takes requests"),
    "engine_up": Series("1 if the engine takes requests", _DEVICE),
    "engine_restarts": Series("Times that the engine was started again", _DEVICE, "counter"),
    "workers": Series("Workers that take requests"),
    "worker_restarts": Series("Workers that were replaced", (), "counter"),
}
GPU = {f"gpu_{name}": Series(meaning, _DEVICE) for name, (meaning, _) in READINGS.items()}
SERIES = PLANS | MEMORY | PAGING | LATER_SHAPES | L2 | TRAFFIC | PROCESSES | GPU


def family(name: str) -> Any:
    """Makes an empty metric family for a series."""
    meaning, labels, kind = SERIES[name]
    return _FAMILIES[kind](f"{PREFIX}_{name}", meaning, labels=labels)


def families(samples: Iterable[Sample]) -> Iterable[Metric]:
    """Groups samples into metric families. Of samples with the same name and labels, the last wins."""
    found: dict[str, Any] = {}
    for (name, *labels), value in dict(samples).items():
        if name not in found:
            found[name] = family(name)
        found[name].add_metric(labels, value)
    return found.values()
