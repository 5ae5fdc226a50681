"""Prometheus metrics, read at each scrape. No label takes its value from a request."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from gpu.graph.tensors import Array
from gpu.runtime.nvml import READINGS, Monitor
from service.engine.messages import ShapePlanned
from service.ipc import ledger
from service.ipc.ledger import Ledger
from service.supervisor import plan_metrics, triton_metrics
from service.supervisor.crew import Crew
from service.supervisor.plan_metrics import MODEL, PREFIX

# From the ledger. A counter has a cell for each value of its own label, if it has one.
COUNTERS: dict[str, tuple[str, str, Mapping[Any, int]]] = {
    "requests": ("Inference and image requests", "outcome", ledger.OUTCOMES),
    "pictures": ("Pictures decoded", "decoder", {"gpu": ledger.GPU_PICTURES, "cpu": ledger.CPU_PICTURES}),
    "graph_replays": ("CUDA graph replays, one for each batch", "", {"": ledger.REPLAYS}),
    "non_finite_outputs": ("Answers with NaN or infinity to finite inputs", "", {"": ledger.NON_FINITE}),
}
HISTOGRAMS = {
    "request_seconds": ("From a request's headers to its answer, if ok", ledger.REQUEST_SECONDS),
    "queue_seconds": ("How long a request waited in the engine", ledger.QUEUE_SECONDS),
    "compute_seconds": ("How long a batch took, copies included", ledger.COMPUTE_SECONDS),
    "batch_size": ("Rows in a batch", ledger.BATCH_SIZE),
}


class Metrics:
    """A model's series begin when it is loaded, and end when it is unloaded."""

    def __init__(self, crew: Crew, counts: Ledger, with_triton_names: bool) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._crew, self._ledger, self._with_triton_names = crew, counts, with_triton_names
        self._late, self._monitor = _LateShapes(), cache(Monitor)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def planned(self, shape: ShapePlanned) -> None:
        self._late.count(shape)

    def traffic(self) -> list[dict[str, Any]]:
        """Each model's totals so far, for the status page."""
        models = []
        for (name, version), totals in self._totals().items():
            outcomes = {outcome: float(totals[cell]) for outcome, cell in ledger.OUTCOMES.items()}
            model: dict[str, Any] = {"name": name, "version": version, "requests_total": outcomes}
            for title, (_, histogram) in HISTOGRAMS.items():
                model[f"{title}_count"], model[f"{title}_sum"] = (
                    histogram.count(totals),
                    histogram.total(totals),
                )
                model[f"{title}_bucket"] = dict(histogram.buckets(totals))
            models.append(model)
        return models

    def collect(self) -> Iterator[Metric]:
        totals, snapshots = self._totals(), [engine.snapshot for engine in self._crew.engines]
        gpus = [snapshot.gpu for snapshot in snapshots if snapshot.gpu]
        readings = {uuid: self._monitor(uuid).read() for uuid in {gpu.uuid for gpu in gpus}}
        yield from _of_ledger(totals)
        yield from self._late.collect(set(totals))
        yield from _of_processes(self._crew)
        yield from plan_metrics.families(snapshots)
        for name, (meaning, _) in READINGS.items():
            if found := {gpu.name: readings[gpu.uuid][name] for gpu in gpus if name in readings[gpu.uuid]}:
                yield _by_device(GaugeMetricFamily, f"gpu_{name}", meaning, found)
        if self._with_triton_names:
            yield from triton_metrics.families(totals, readings)

    def _totals(self) -> dict[tuple[str, str], Array]:
        return {key.labels: self._ledger.totals(key.slot) for key in self._crew.catalog.sources}


class _LateShapes:
    """What the engines report of shapes that came after load."""

    def __init__(self) -> None:
        self._models: set[tuple[str, str]] = set()
        labels = (*MODEL, "provider", "algorithm")
        self._convolutions = Counter(
            "late_conv_plans", "Convolutions planned after load", labels, PREFIX, registry=None
        )
        self._evictions = Counter(
            "shape_evictions", "Shapes that left the cache to make room", MODEL, PREFIX, registry=None
        )
        meaning = "How long a shape took to plan after load"
        self._seconds = Histogram(
            "shape_plan_seconds", meaning, MODEL, PREFIX, registry=None, buckets=ledger.SECONDS
        )

    def count(self, shape: ShapePlanned) -> None:
        self._models.add(model := shape.model.labels)
        self._seconds.labels(*model).observe(shape.seconds)
        self._evictions.labels(*model).inc(shape.evicted is not None)
        for step in (step for step in shape.program.steps if step.convolutions):
            # A kernel's tile depends on the request's shape, so only its kind is a label.
            kind = re.sub(r"_\d.*", "", step.choice.algorithm)
            self._convolutions.labels(*model, step.choice.provider, kind).inc(len(step.convolutions))

    def collect(self, models: set[tuple[str, str]]) -> Iterator[Metric]:
        gone, self._models = self._models - models, models
        for model in models:
            self._seconds.labels(*model)
            self._evictions.labels(*model)
        for metric in (self._convolutions, self._evictions, self._seconds):
            for model in gone:
                metric.remove_by_labels(dict(zip(MODEL, model, strict=True)))
            yield from metric.collect()


def _of_ledger(models: Mapping[tuple[str, str], Array]) -> Iterator[Metric]:
    for name, (meaning, label, cells) in COUNTERS.items():
        counter = CounterMetricFamily(f"{PREFIX}_{name}", meaning, labels=(*MODEL, label) if label else MODEL)
        for model, totals in models.items():
            for value, cell in cells.items():
                counter.add_metric((*model, value) if label else model, totals[cell])
        yield counter
    for name, (meaning, histogram) in HISTOGRAMS.items():
        family = HistogramMetricFamily(f"{PREFIX}_{name}", meaning, labels=MODEL)
        for model, totals in models.items():
            family.add_metric(model, histogram.buckets(totals), histogram.total(totals))
        yield family
    depth = GaugeMetricFamily(f"{PREFIX}_queue_depth", "Requests read and not yet answered", labels=MODEL)
    for model, totals in models.items():
        depth.add_metric(model, totals[ledger.WAITING])
    yield depth


def _of_processes(crew: Crew) -> Iterator[Metric]:
    up = sum(worker.is_up for worker in list(crew.workers.values()))
    yield GaugeMetricFamily(f"{PREFIX}_workers", "Workers that take requests", up)
    yield CounterMetricFamily(f"{PREFIX}_worker_restarts", "Workers that were replaced", crew.worker_restarts)
    engines = {device: engine for engine in crew.engines for device in engine.devices}
    running = {device: engine.is_running for device, engine in engines.items()}
    yield _by_device(GaugeMetricFamily, "engine_up", "1 if the engine takes requests", running)
    restarts = {device: engine.restarts for device, engine in engines.items()}
    yield _by_device(
        CounterMetricFamily, "engine_restarts", "Times that the engine was started again", restarts
    )
    gpus = [(gpu, engine) for engine in crew.engines if (gpu := engine.snapshot.gpu)]
    switches = {gpu.name: engine.l2_switches for gpu, engine in gpus}
    yield _by_device(
        CounterMetricFamily, "l2_switches", "Times that the set-aside changed its size", switches
    )
    made = {gpu.name: gpu.allocations for gpu, _ in gpus}
    yield _by_device(
        GaugeMetricFamily, "device_allocations", "Device allocations since the engine started", made
    )


def _by_device(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, values: Mapping[str, float]
) -> Metric:
    family = kind(f"{PREFIX}_{name}", meaning, labels=["device"])
    for device, value in values.items():
        family.add_metric([device], value)
    return family
