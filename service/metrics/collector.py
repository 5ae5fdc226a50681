"""Collects the Prometheus metrics at each scrape. No label takes its value from a request."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Protocol

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.metrics_core import Metric

from gpu.device.nvml import Monitor
from gpu.graph.tensors import Array
from service.ipc import counters
from service.ipc.counters import SharedCounters
from service.ipc.engine_messages import ShapePlanned
from service.ipc.snapshot import EngineSnapshot
from service.ipc.view import ModelKey
from service.metrics import plan_metrics, triton_metrics
from service.metrics.series import MODEL, PREFIX, SERIES, Sample, families, family

# The counters' cells, by a metric's name and the value of its own label.
_CELLS: dict[tuple[str, ...], int] = {
    **{("requests", outcome): cell for outcome, cell in counters.OUTCOMES.items()},
    ("pictures", "gpu"): counters.GPU_IMAGES,
    ("pictures", "cpu"): counters.CPU_IMAGES,
    ("graph_replays",): counters.REPLAYS,
    ("non_finite_outputs",): counters.NON_FINITE,
    ("queue_depth",): counters.WAITING,
}
_HISTOGRAMS = {
    "request_seconds": counters.REQUEST_SECONDS,
    "queue_seconds": counters.QUEUE_SECONDS,
    "compute_seconds": counters.COMPUTE_SECONDS,
    "batch_size": counters.BATCH_SIZE,
}


class MetricsSource(Protocol):
    """What a scrape reads from the supervisor, on a thread other than its event loop's."""

    def model_keys(self) -> Iterable[ModelKey]: ...
    def snapshots(self) -> list[EngineSnapshot]: ...
    def process_samples(self) -> Iterable[Sample]: ...


class MetricsCollector:
    """The server's Prometheus collector. A model's series begin at its load and end at its unload."""

    def __init__(self, source: MetricsSource, counts: SharedCounters, with_triton_names: bool) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._source, self._counters, self._with_triton_names = source, counts, with_triton_names
        self._late, self._monitor = _LateShapes(), cache(Monitor)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def planned(self, shape: ShapePlanned) -> None:
        """Counts a shape that an engine planned after load."""
        self._late.count(shape)

    def traffic(self) -> list[dict[str, Any]]:
        """Each model's totals so far, for the status page, with the first engine's paging."""
        models, paging = [], {labels[:2]: row for labels, row in reversed(self._paging().items())}
        for (name, version), totals in self._totals().items():
            outcomes = {outcome: float(totals[cell]) for outcome, cell in counters.OUTCOMES.items()}
            model: dict[str, Any] = {"name": name, "version": version, "requests_total": outcomes}
            for title, histogram in _HISTOGRAMS.items():
                model[f"{title}_count"] = histogram.count(totals)
                model[f"{title}_sum"] = histogram.total(totals)
                model[f"{title}_bucket"] = dict(histogram.buckets(totals))
            if (row := paging.get((name, version))) is not None:
                model["resident"] = bool(row[counters.RESIDENT])
                model["page_ins"] = counters.PAGE_IN_SECONDS.count(row)
            models.append(model)
        return models

    def collect(self) -> Iterator[Metric]:
        totals, snapshots = self._totals(), self._source.snapshots()
        gpus = [snapshot.gpu for snapshot in snapshots if snapshot.gpu]
        readings = {uuid: self._monitor(uuid).read() for uuid in {gpu.uuid for gpu in gpus}}
        yield from _of_counters(totals)
        yield from _of_paging(self._paging())
        yield from self._late.collect(set(totals))
        yield from families(self._source.process_samples())
        yield from families(sample for snapshot in snapshots for sample in plan_metrics.samples(snapshot))
        yield from families(
            ((f"gpu_{name}", gpu.name), value) for gpu in gpus for name, value in readings[gpu.uuid].items()
        )
        if self._with_triton_names:
            yield from triton_metrics.families(totals, readings)

    def _paging(self) -> dict[tuple[str, ...], Array]:
        """The counters of each model on each GPU. Weights that are not paged are always resident."""
        rows: dict[tuple[str, ...], Array] = {}
        for engine, snapshot in enumerate(self._source.snapshots()):
            for key, info in ((key, info) for key, info in snapshot.newest.items() if info.plan.programs):
                row = rows[*key.labels, info.plan.device] = self._counters.of_engine(key.slot, engine)
                row[counters.RESIDENT] = row[counters.RESIDENT] > 0 or not info.plan.memory.paged_bytes
        return rows

    def _totals(self) -> dict[tuple[str, str], Array]:
        return {key.labels: self._counters.totals(key.slot) for key in self._source.model_keys()}


class _LateShapes:
    """The metrics of shapes that were planned after load."""

    def __init__(self) -> None:
        self._models: set[tuple[str, str]] = set()
        self._convolutions = Counter(**_definition("late_conv_plans"))
        self._evictions = Counter(**_definition("shape_evictions"))
        self._seconds = Histogram(**_definition("shape_plan_seconds"), buckets=counters.SECONDS)

    def count(self, shape: ShapePlanned) -> None:
        self._models.add(model := shape.model.labels)
        self._seconds.labels(*model).observe(shape.seconds)
        self._evictions.labels(*model).inc(shape.evicted is not None)
        for step in (step for step in shape.program.steps if step.convolutions):
            # A kernel's tile depends on the request's shape, so only its kind is a label.
            kind = re.sub(r"_\d.*", "", step.choice.algorithm)
            self._convolutions.labels(*model, step.choice.provider, kind).inc(len(step.convolutions))

    def collect(self, models: set[tuple[str, str]]) -> Iterator[Metric]:
        """Yields the series of these models, and drops those of any other."""
        gone, self._models = self._models - models, models
        for model in models:
            self._seconds.labels(*model)
            self._evictions.labels(*model)
        for metric in (self._convolutions, self._evictions, self._seconds):
            for model in gone:
                metric.remove_by_labels(dict(zip(MODEL, model, strict=True)))
            yield from metric.collect()


def _definition(name: str) -> dict[str, Any]:
    meaning, labels, _ = SERIES[name]
    return {"name": f"{PREFIX}_{name}", "documentation": meaning, "labelnames": labels, "registry": None}


def _of_paging(rows: Mapping[tuple[str, ...], Array]) -> Iterator[Metric]:
    histogram, seconds = counters.PAGE_IN_SECONDS, family("weight_page_in_seconds")
    yield from families(
        (("weights_resident", *labels), row[counters.RESIDENT]) for labels, row in rows.items()
    )
    yield from families((("weight_page_ins", *labels), histogram.count(row)) for labels, row in rows.items())
    for labels, row in rows.items():
        seconds.add_metric(labels, histogram.buckets(row), histogram.total(row))
    yield seconds


def _of_counters(models: Mapping[tuple[str, str], Array]) -> Iterator[Metric]:
    yield from families(
        ((name, *model, *own), totals[cell])
        for (name, *own), cell in _CELLS.items()
        for model, totals in models.items()
    )
    for name, histogram in _HISTOGRAMS.items():
        buckets = family(name)
        for model, totals in models.items():
            buckets.add_metric(model, histogram.buckets(totals), histogram.total(totals))
        yield buckets
