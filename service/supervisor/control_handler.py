"""Answering the workers' questions, which are all that is not a request to run a model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson
from prometheus_client.exposition import choose_encoder

from gpu.plan.report import plan_document
from service import page
from service.ipc import worker_messages
from service.metrics.collector import Metrics
from service.protocol.errors import RequestError, unavailable
from service.supervisor import regions
from service.supervisor.model_control import ModelControl
from service.supervisor.process_group import Crew

_MOST_QUESTIONS = 256


class Desk:
    """Documents are written on one thread of their own, since the event loop has connections to deal."""

    def __init__(self, crew: Crew, metrics: Metrics, control: ModelControl) -> None:
        self._crew, self._metrics, self._control = crew, metrics, control
        self._writer, self._room = ThreadPoolExecutor(1, "desk"), asyncio.Semaphore(_MOST_QUESTIONS)

    async def answer(self, question: worker_messages.ToSupervisor) -> object:
        if self._room.locked():
            raise unavailable(f"{_MOST_QUESTIONS} requests for documents and changes are waiting already")
        async with self._room:
            return await self._answer(question)

    async def _answer(self, question: worker_messages.ToSupervisor) -> object:
        match question:
            case worker_messages.Scrape(accept):
                encode, content_type = choose_encoder(accept)
                return await self._write(lambda: encode(self._metrics.registry)), content_type
            case worker_messages.ShowPlan():
                return await self._write(lambda: orjson.dumps(self._plan(question)))
            case worker_messages.ShowStatus(part):
                return await self._write(
                    lambda: orjson.dumps(self._plans() if part == "plans" else self._traffic())
                )
            case worker_messages.ListRepositories(only_ready):
                entries = await self._control.index()
                return [entry._asdict() for entry in entries if entry.state == "READY" or not only_ready]
            case worker_messages.ChangeModel(action, name):
                await (self._control.load if action == "load" else self._control.unload)(name)
            case worker_messages.RegisterRegion():
                await regions.register(self._crew, question)
            case worker_messages.UnregisterRegion(name):
                await regions.unregister(self._crew, name)
        return None

    async def _write(self, document: Callable[[], bytes]) -> bytes:
        return await asyncio.wrap_future(self._writer.submit(document))

    def _plan(self, asked: worker_messages.ShowPlan) -> dict[str, Any]:
        infos = [engine.snapshot.models.get(asked.model) for engine in self._crew.engines]
        if not (plans := {info.plan.device: info.plan for info in infos if info}):
            raise unavailable("the model is loading")
        if not (plan := plans.get(asked.device or next(iter(plans)))):
            raise RequestError(404, f"{asked.model} runs on {' and '.join(plans)} alone")
        return plan_document(plan)

    def _plans(self) -> dict[str, Any]:
        """The page shows the first engine's."""
        snapshot, sources = self._crew.engines[0].snapshot, self._crew.catalog.sources
        served = [(source, snapshot.models[key]) for key, source in sources.items() if key in snapshot.models]
        served.sort(key=lambda pair: (pair[0].name, -int(pair[0].version)))
        return page.plans_document(served, snapshot.gpu.description if snapshot.gpu else "")

    def _traffic(self) -> dict[str, Any]:
        """The plans are worth asking for again when `revision` changes."""
        snapshot, served = self._crew.engines[0].snapshot, self._crew.catalog.sources
        loads = [
            (key.serial, key in served, [program.shape for program in info.plan.later_programs])
            for key, info in snapshot.models.items()
        ]
        return {
            "ready": bool(self._crew.running),
            "revision": hash(repr(loads)) % (1 << 52),
            "set_aside_bytes": snapshot.gpu and snapshot.gpu.l2.set_aside_bytes,
            "models": self._metrics.traffic(),
        }
