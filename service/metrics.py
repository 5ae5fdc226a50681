"""Prometheus metrics. No label takes its value from a request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from gpu.runtime.nvml import READINGS, Monitor
from service import plan_metrics
from service.engine.messages import BatchRan, ModelKey, ShapePlanned
from service.engine.planned import Snapshot
from service.errors import Outcome
from service.plan_metrics import MODEL, PLAN_GAUGES

PREFIX = "convserve"
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """A model's series begin when it is loaded, and end when it is unloaded."""

    def __init__(self, models: Iterable[ModelKey]) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._models: set[tuple[str, str]] = set()
        self._snapshot = Snapshot()
        self._monitor: Monitor | None = None

        def counter(name: str, meaning: str, labels: Sequence[str]) -> Counter:
            return Counter(name, meaning, labels, PREFIX, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(name, meaning, MODEL, PREFIX, registry=registry, buckets=buckets)

        self._requests = counter("requests", "Inference and image requests", (*MODEL, "outcome"))
        self._replays = counter("graph_replays", "CUDA graph replays, one for each batch", MODEL)
        self._restarts = counter("engine_restarts", "Times that the engine was started again", ("device",))
        self._late_convolutions = counter(
            "late_conv_plans", "Convolutions planned after load", (*MODEL, "provider", "algorithm")
        )
        self._evictions = counter("shape_evictions", "Shapes that left the cache to make room", MODEL)
        self._non_finite = counter(
            "non_finite_outputs", "Answers with NaN or infinity to finite inputs", MODEL
        )
        self._plan_seconds = histogram("shape_plan_seconds", "How long a shape took to plan after load")
        self._request_seconds = histogram("request_seconds", "From a request's headers to its answer, if ok")
        self._queue_seconds = histogram("queue_seconds", "How long a request waited in the engine")
        self._compute_seconds = histogram("compute_seconds", "How long a batch took, copies included")
        self._batch_size = histogram("batch_size", "Rows in a batch", _ROWS)
        self.queue_depth = Gauge(
            "queue_depth", "Requests read and not yet answered", MODEL, PREFIX, registry=registry
        )
        self._allocations = Gauge(
            "device_allocations",
            "Device allocations since the engine started",
            ("device",),
            PREFIX,
            registry=registry,
        )
        self._switches = counter("l2_switches", "Times that the set-aside changed its size", ("device",))
        self._track({key.labels for key in models})
        registry.register(self)
        ProcessCollector(registry=registry)

    def answered(self, key: ModelKey, outcome: Outcome, seconds: float) -> None:
        if key.labels in self._models:
            self._requests.labels(*key.labels, outcome).inc()
            if outcome == "ok":
                self._request_seconds.labels(*key.labels).observe(seconds)

    def changed(self, snapshot: Snapshot) -> None:
        before, self._snapshot = self._snapshot.gpu, snapshot
        self._track({key.labels for key in snapshot.models})
        for device in self._devices():
            self._restarts.labels(device)
        if gpu := snapshot.gpu:
            self._monitor = self._monitor or Monitor(gpu.uuid)
            self._switches.labels(gpu.name).inc(gpu.l2.set_aside_bytes != (before or gpu).l2.set_aside_bytes)
            if not before or before.allocations != gpu.allocations:
                self._allocations.labels(gpu.name).set(gpu.allocations)

    def planned(self, shape: ShapePlanned) -> None:
        model = shape.model.labels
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
        model = batch.model.labels
        self._batch_size.labels(*model).observe(batch.rows)
        self._non_finite.labels(*model).inc(batch.non_finite)
        self._compute_seconds.labels(*model).observe(batch.compute_seconds)
        for seconds in batch.queue_seconds:
            self._queue_seconds.labels(*model).observe(seconds)
        if (device := self._snapshot.models[batch.model].plan.device) != "cpu":
            self._replays.labels(*model).inc()
            self._allocations.labels(device).set(batch.allocations)

    def traffic(self) -> dict[tuple[str, str], dict[str, Any]]:
        """For each model, its totals so far by their names, with histogram buckets and outcomes by label."""
        found: dict[tuple[str, str], dict[str, Any]] = {}
        for metric in (self._requests, self._request_seconds, self._batch_size):
            for sample in (sample for family in metric.collect() for sample in family.samples):
                totals = found.setdefault((sample.labels["model"], sample.labels["version"]), {})
                name = sample.name.removeprefix(f"{PREFIX}_")
                if label := sample.labels.get("le") or sample.labels.get("outcome"):
                    totals.setdefault(name, {})[label] = sample.value
                else:
                    totals[name] = sample.value
        return found

    def collect(self) -> Iterator[Metric]:
        """The plans' gauges and NVML's, at each scrape."""
        snapshot = self._snapshot
        families = {
            name: GaugeMetricFamily(f"{PREFIX}_{name}", meaning, labels=labels)
            for name, (meaning, labels) in PLAN_GAUGES.items()
        }
        for (name, *values), value in dict(plan_metrics.samples(snapshot)).items():
            families[name].add_metric(values, value)
        yield from families.values()
        if self._monitor and snapshot.gpu:
            for name, value in self._monitor.read().items():
                family = GaugeMetricFamily(f"{PREFIX}_gpu_{name}", READINGS[name][0], labels=["device"])
                family.add_metric([snapshot.gpu.name], value)
                yield family

    def _track(self, models: set[tuple[str, str]]) -> None:
        plain = (
            self._request_seconds, self._queue_seconds, self._compute_seconds, self._batch_size,
            self._plan_seconds, self._replays, self._evictions, self._non_finite, self.queue_depth,
        )  # fmt: skip
        for model in models - self._models:
            for outcome in get_args(Outcome):
                self._requests.labels(*model, outcome)
            for metric in plain:
                metric.labels(*model)
        for model in self._models - models:
            for metric in (*plain, self._requests, self._late_convolutions):
                metric.remove_by_labels(dict(zip(MODEL, model, strict=True)))
        self._models = models

    def _devices(self) -> set[str]:
        devices = {model.plan.device for model in self._snapshot.models.values()}
        return devices | ({self._snapshot.gpu.name} if self._snapshot.gpu else set())
