"""Prometheus metrics. No label takes its value from a request."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from gpu.errors import InputError
from gpu.plan.tuned import FAILURES
from gpu.runtime.nvml import READINGS, Monitor
from service.engine.messages import BatchRan, ModelInfo, Ready, ShapePlanned
from service.errors import Outcome, RequestError
from service.models.source import ModelSource

PREFIX = "convserve"
_MODEL = ("model", "version")
_LAYER = (*_MODEL, "shape", "layer")
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

# What the plans say: each gauge's name, meaning and labels.
PLAN_GAUGES = {
    "model_info": ("Where a model runs, and why there", (*_MODEL, "device", "precision", "reason")),
    "conv_plan_info": ("The kernel chosen for a convolution", (*_LAYER, "provider", "algorithm", "math")),
    "conv_workspace_bytes": ("Workspace that a convolution needs", _LAYER),
    "host_node_info": ("A node that ONNX Runtime runs, in a model on the GPU", (*_MODEL, "node", "op")),
    "precision_error": ("The error against ONNX Runtime, in the check at load", (*_MODEL, "precision")),
    "precision_fallback": ("1 if the precision that was asked for failed that check, and gave way", _MODEL),
    "cached_shapes": ("Shapes that came after load, and are planned now", _MODEL),
    "rejected_kernels": ("Candidates that failed the tuner's checks", (*_MODEL, "reason")),
    "workspace_bytes": ("The workspace that all layers and models share", ("device",)),
    "activation_bytes": ("The activation arena that all models share", ("device",)),
    "weight_bytes": ("A model's weight arena", (*_MODEL, "device")),
    "l2_info": ("The L2 pinning mode, and the reason for the decision", ("device", "mode", "reason")),
    "l2_pinning_active": ("1 while weights are pinned", ("device",)),
    "l2_requested_bytes": ("The set-aside that was asked of the driver", ("device",)),
    "l2_set_aside_bytes": ("The set-aside, read back from the driver", ("device",)),
    "l2_max_set_aside_bytes": ("The largest set-aside that the device grants", ("device",)),
    "l2_window_bytes": ("The access-policy window over a model's weights", (*_MODEL, "device")),
    "l2_window_persisting_ratio": ("The share of the window that persists (hitRatio)", (*_MODEL, "device")),
}


class Metrics:
    def __init__(self, sources: Sequence[ModelSource]) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._versions = {source.name: source.version for source in sources}
        self._ready: Ready | None = None
        self._monitor: Monitor | None = None

        def counter(name: str, meaning: str, labels: Sequence[str]) -> Counter:
            return Counter(name, meaning, labels, PREFIX, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(name, meaning, _MODEL, PREFIX, registry=registry, buckets=buckets)

        self._requests = counter("requests", "Inference and image requests", (*_MODEL, "outcome"))
        self._replays = counter("graph_replays", "CUDA graph replays, one for each batch", _MODEL)
        self._restarts = counter("engine_restarts", "Times that the engine was started again", ("device",))
        self._late_convolutions = counter(
            "late_conv_plans", "Convolutions planned after load", (*_MODEL, "provider", "algorithm")
        )
        self._evictions = counter("shape_evictions", "Shapes that left the cache to make room", _MODEL)
        self._non_finite = counter(
            "non_finite_outputs", "Answers with NaN or infinity to finite inputs", _MODEL
        )
        self._plan_seconds = histogram("shape_plan_seconds", "How long a shape took to plan after load")
        self._request_seconds = histogram("request_seconds", "From a request's headers to its answer, if ok")
        self._queue_seconds = histogram("queue_seconds", "How long a request waited in the engine")
        self._compute_seconds = histogram("compute_seconds", "How long a batch took, copies included")
        self._batch_size = histogram("batch_size", "Rows in a batch", _ROWS)
        self.queue_depth = Gauge(
            "queue_depth", "Requests read and not yet answered", _MODEL, PREFIX, registry=registry
        )
        self._allocations = Gauge(
            "device_allocations",
            "Device allocations since the engine started",
            ("device",),
            PREFIX,
            registry=registry,
        )
        for model in self._versions.items():
            for outcome in get_args(Outcome):
                self._requests.labels(*model, outcome)
            for metric in (
                self._request_seconds,
                self._queue_seconds,
                self._compute_seconds,
                self._batch_size,
                self._plan_seconds,
            ):
                metric.labels(*model)
            for count in (self._replays, self._evictions, self._non_finite):
                count.labels(*model)
            self.queue_depth.labels(*model)
        registry.register(self)
        ProcessCollector(registry=registry)

    @contextmanager
    def request(self, source: ModelSource) -> Iterator[None]:
        started = time.perf_counter()
        outcome: Outcome = "failed"
        try:
            yield
            outcome = "ok"
            self._request_seconds.labels(source.name, source.version).observe(time.perf_counter() - started)
        except (InputError, RequestError) as error:
            outcome = error.outcome if isinstance(error, RequestError) else "invalid"
            raise
        finally:
            self._requests.labels(source.name, source.version, outcome).inc()

    def loaded(self, ready: Ready) -> None:
        self._ready = ready
        for device in self._devices():
            self._restarts.labels(device)
        if ready.gpu:
            self._monitor = Monitor(ready.gpu.uuid)
            self._allocations.labels(ready.gpu.name).set(ready.allocations)

    def planned(self, shape: ShapePlanned, models: Mapping[str, ModelInfo]) -> None:
        model = shape.model, self._versions[shape.model]
        self._ready = self._ready and replace(self._ready, models=models)
        self._plan_seconds.labels(*model).observe(shape.seconds)
        self._evictions.labels(*model).inc(shape.evicted is not None)
        for step in (step for step in shape.program.steps if step.convolutions):
            # A kernel's tile depends on the request's shape, so only its kind is a label.
            kind = re.sub(r"_\d.*", "", step.choice.algorithm)
            self._late_convolutions.labels(*model, step.choice.provider, kind).inc(len(step.convolutions))

    def restarted(self) -> None:
        for device in self._devices():
            self._restarts.labels(device).inc()

    def ran(self, batch: BatchRan) -> None:
        model = batch.model, self._versions[batch.model]
        self._batch_size.labels(*model).observe(batch.rows)
        self._non_finite.labels(*model).inc(batch.non_finite)
        self._compute_seconds.labels(*model).observe(batch.compute_seconds)
        for seconds in batch.queue_seconds:
            self._queue_seconds.labels(*model).observe(seconds)
        if self._ready and (device := self._ready.models[batch.model].plan.device) != "cpu":
            self._replays.labels(*model).inc()
            self._allocations.labels(device).set(batch.allocations)

    def collect(self) -> Iterator[Metric]:
        """The plans' gauges and NVML's, at each scrape."""
        samples = dict(self._plan_samples())
        for name, (meaning, labels) in PLAN_GAUGES.items():
            family = GaugeMetricFamily(f"{PREFIX}_{name}", meaning, labels=labels)
            for key, value in samples.items():
                if key[0] == name:
                    family.add_metric(key[1:], value)
            yield family
        if self._monitor and self._ready and self._ready.gpu:
            for name, value in self._monitor.read().items():
                family = GaugeMetricFamily(f"{PREFIX}_gpu_{name}", READINGS[name][0], labels=["device"])
                family.add_metric([self._ready.gpu.name], value)
                yield family

    def _devices(self) -> set[str]:
        return {model.plan.device for model in self._ready.models.values()} if self._ready else set()

    def _plan_samples(self) -> Iterator[tuple[tuple[str, ...], float]]:
        """A gauge's name and label values, and its value. Models on one device repeat that device's."""
        for name, info in self._ready.models.items() if self._ready else ():
            model, plan = (name, self._versions[name]), info.plan
            device, l2 = plan.device, plan.l2
            yield ("model_info", *model, device, plan.precision, info.reason), 1
            yield ("workspace_bytes", device), plan.workspace_bytes
            yield ("activation_bytes", device), plan.activation_bytes
            yield ("weight_bytes", *model, device), plan.weight_bytes
            yield ("l2_info", device, l2.mode, l2.reason), 1
            yield ("l2_pinning_active", device), l2.active
            yield ("l2_requested_bytes", device), l2.requested_bytes
            yield ("l2_set_aside_bytes", device), l2.set_aside_bytes
            yield ("l2_max_set_aside_bytes", device), l2.max_set_aside_bytes
            yield ("l2_window_bytes", *model, device), plan.l2_window.nbytes
            yield ("l2_window_persisting_ratio", *model, device), plan.l2_window.ratio
            for reason in FAILURES:
                yield ("rejected_kernels", *model, reason), plan.failed_kernels.get(reason, 0)
            yield ("cached_shapes", *model), len(plan.later_programs)
            yield ("precision_fallback", *model), len(plan.checks) > 1
            for check in plan.checks:
                yield ("precision_error", *model, check.precision), check.error
            for program in plan.programs:
                for step in program.steps:
                    if step.choice.algorithm == "onnxruntime":
                        yield ("host_node_info", *model, step.name, step.op_type), 1
                    for convolution in step.convolutions:
                        layer, choice = (*model, program.shape, convolution), step.choice
                        yield ("conv_plan_info", *layer, choice.provider, choice.algorithm, choice.math), 1
                        yield ("conv_workspace_bytes", *layer), choice.workspace_bytes
