"""Handles the workers' calls to the supervisor: metrics, plans, model control and regions."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson
from prometheus_client.exposition import choose_encoder

from gpu.plan.report import plan_document
from service import page
from service.ipc import worker_messages
from service.metrics.collector import MetricsCollector
from service.protocol.errors import RequestError, unavailable
from service.supervisor import regions
from service.supervisor.model_control import ModelControl
from service.supervisor.on_demand import OnDemandLoader
from service.supervisor.process_group import ProcessGroup

_MAX_PENDING_CALLS = 256


class ControlHandler:
    """Answers the workers' calls. Documents are built on a thread of their own, so that the event loop stays
    free to accept connections."""

    def __init__(
        self, group: ProcessGroup, metrics: MetricsCollector, control: ModelControl, on_demand: OnDemandLoader
    ) -> None:
        self._group, self._metrics, self._control = group, metrics, control
        self.on_demand = on_demand
        self._writer, self._slots = ThreadPoolExecutor(1, "documents"), asyncio.Semaphore(_MAX_PENDING_CALLS)

    async def handle(self, message: worker_messages.SupervisorCall) -> object:
        """Answers one call, or raises a 503 if too many are pending."""
        if self._slots.locked():
            raise unavailable(f"{_MAX_PENDING_CALLS} requests for documents and changes are waiting already")
        async with self._slots:
            return await self._dispatch(message)

    async def _dispatch(self, message: worker_messages.SupervisorCall) -> object:
        match message:
            case worker_messages.Scrape(accept):
                encode, content_type = choose_encoder(accept)
                return await self._write(lambda: encode(self._metrics.registry)), content_type
            case worker_messages.GetPlan():
                return await self._write(lambda: orjson.dumps(self._plan(message)))
            case worker_messages.GetStatus(part):
                return await self._write(
                    lambda: orjson.dumps(self._plans() if part == "plans" else self._traffic())
                )
            case worker_messages.ListRepositories(only_ready):
                entries = await self._control.index()
                return [entry._asdict() for entry in entries if entry.state == "READY" or not only_ready]
            case worker_messages.ChangeModel(action, name):
                await (self._control.load if action == "load" else self._control.unload)(name)
            case worker_messages.DemandModel(name):
                await self.on_demand.demand(name)
            case worker_messages.RegisterRegion():
                await regions.register(self._group, message)
            case worker_messages.UnregisterRegion(name):
                await regions.unregister(self._group, name)
        return None

    async def _write(self, document: Callable[[], bytes]) -> bytes:
        return await asyncio.wrap_future(self._writer.submit(document))

    def _plan(self, message: worker_messages.GetPlan) -> dict[str, Any]:
        infos = [engine.snapshot.models.get(message.model) for engine in self._group.engines]
        if not (plans := {info.plan.device: info.plan for info in infos if info}):
            raise unavailable("the model is loading")
        if not (plan := plans.get(message.device or next(iter(plans)))):
            raise RequestError(404, f"{message.model} runs on {' and '.join(plans)} alone")
        return plan_document(plan)

    def _plans(self) -> dict[str, Any]:
        """Builds the status page's plans, which are the first engine's."""
        snapshot, sources = self._group.engines[0].snapshot, self._group.catalog.sources
        served = [(source, snapshot.models[key]) for key, source in sources.items() if key in snapshot.models]
        served.sort(key=lambda pair: (pair[0].name, -int(pair[0].version)))
        return page.plans_document(served, snapshot.gpu.description if snapshot.gpu else "")

    def _traffic(self) -> dict[str, Any]:
        """Builds the status page's traffic. Its `revision` changes when the plans should be fetched again."""
        snapshot, served = self._group.engines[0].snapshot, self._group.catalog.sources
        loads = [
            (key.serial, key in served, [program.shape for program in info.plan.later_programs])
            for key, info in snapshot.models.items()
        ]
        return {
            "ready": bool(self._group.running),
            "revision": hash(repr((loads, snapshot.gpu and snapshot.gpu.l2.reason))) % (1 << 52),
            "set_aside_bytes": snapshot.gpu and snapshot.gpu.l2.set_aside_bytes,
            "models": self._metrics.traffic(),
        }
