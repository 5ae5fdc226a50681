"""Prometheus metrics, read at each scrape. No label takes its value from a request."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.metrics_core import Metric

from gpu.graph.tensors import Array
from gpu.runtime.nvml import Monitor
from service.engine.messages import ShapePlanned
from service.ipc import ledger
from service.ipc.ledger import Ledger
from service.supervisor import plan_metrics, triton_metrics
from service.supervisor.crew import Crew
from service.supervisor.series import MODEL, PREFIX, SERIES, Sample, families, family

# The ledger's cells, by a metric's name and the value of its own label.
_CELLS: dict[tuple[str, ...], int] = {
    **{("requests", outcome): cell for outcome, cell in ledger.OUTCOMES.items()},
    ("pictures", "gpu"): ledger.GPU_PICTURES,
    ("pictures", "cpu"): ledger.CPU_PICTURES,
    ("graph_replays",): ledger.REPLAYS,
    ("non_finite_outputs",): ledger.NON_FINITE,
    ("queue_depth",): ledger.WAITING,
}
_HISTOGRAMS = {
    "request_seconds": ledger.REQUEST_SECONDS,
    "queue_seconds": ledger.QUEUE_SECONDS,
    "compute_seconds": ledger.COMPUTE_SECONDS,
    "batch_size": ledger.BATCH_SIZE,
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
            for title, histogram in _HISTOGRAMS.items():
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
        yield from families(_of_processes(self._crew))
        yield from families(sample for snapshot in snapshots for sample in plan_metrics.samples(snapshot))
        yield from families(
            ((f"gpu_{name}", gpu.name), value) for gpu in gpus for name, value in readings[gpu.uuid].items()
        )
        if self._with_triton_names:
            yield from triton_metrics.families(totals, readings)

    def _totals(self) -> dict[tuple[str, str], Array]:
        return {key.labels: self._ledger.totals(key.slot) for key in self._crew.catalog.sources}


class _LateShapes:
    """What the engines report of shapes that came after load."""

    def __init__(self) -> None:
        self._models: set[tuple[str, str]] = set()
        self._convolutions = Counter(**_definition("late_conv_plans"))
        self._evictions = Counter(**_definition("shape_evictions"))
        self._seconds = Histogram(**_definition("shape_plan_seconds"), buckets=ledger.SECONDS)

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


def _definition(name: str) -> dict[str, Any]:
    meaning, labels, _ = SERIES[name]
    return {"name": f"{PREFIX}_{name}", "documentation": meaning, "labelnames": labels, "registry": None}


def _of_ledger(models: Mapping[tuple[str, str], Array]) -> Iterator[Metric]:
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


def _of_processes(crew: Crew) -> Iterator[Sample]:
    yield ("ready",), bool(crew.running) and crew.is_live and not crew.is_draining
    yield ("workers",), sum(worker.is_up for worker in list(crew.workers.values()))
    yield ("worker_restarts",), crew.worker_restarts
    for engine in crew.engines:
        for device in engine.devices:
            yield ("engine_up", device), engine.is_running
            yield ("engine_restarts", device), engine.restarts
        if gpu := engine.snapshot.gpu:
            yield ("l2_switches", gpu.name), engine.l2_switches
            yield ("device_allocations", gpu.name), gpu.allocations
