"""The engines and workers that run now, and telling all of them of a change."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from gpu.errors import ModelError
from service.config.settings import Settings
from service.ipc.channel import Dialogue
from service.ipc.children import Ends
from service.ipc.engine_messages import Load, Order, Unload
from service.ipc.memory import Region
from service.ipc.snapshot import Snapshot, served
from service.ipc.view import ModelKey, View
from service.ipc.worker_messages import Retire
from service.metrics.series import Sample
from service.models.source import ModelSource
from service.protocol.errors import RequestError, unavailable
from service.supervisor.catalog import Catalog
from service.supervisor.engine_handle import Engine
from service.supervisor.watchdog import Watch

# A worker that is slower than this takes the view when it gets to it, or is replaced.
_PUBLISH_SECONDS = 2


@dataclass
class Worker:
    """`dealt` counts the connections that it was given."""

    ends: Ends
    dialogue: Dialogue
    watch: Watch
    is_up: bool = False
    dealt: int = 0


class Crew:
    """Whoever changes the models or the regions, or starts an engine with them, holds `lock`."""

    def __init__(self, settings: Settings, catalog: Catalog, worker_count: int) -> None:
        self.catalog, self.lock, self._worker_count = catalog, asyncio.Lock(), worker_count
        self.engines = [Engine(index, settings) for index in range(len(settings.devices))]
        self.workers: dict[int, Worker] = {}
        self.regions: Mapping[str, Region] = {}
        self.worker_restarts, self.is_live, self.is_draining = 0, True, False

    @property
    def running(self) -> list[Engine]:
        return [engine for engine in self.engines if engine.is_running]

    @property
    def is_complete(self) -> bool:
        up = sum(worker.is_up for worker in self.workers.values())
        return self.running == self.engines and up == self._worker_count

    def model_keys(self) -> Iterable[ModelKey]:
        return self.catalog.sources.keys()

    def snapshots(self) -> list[Snapshot]:
        return [engine.snapshot for engine in self.engines]

    def process_samples(self) -> Iterator[Sample]:
        yield ("ready",), bool(self.running) and self.is_live and not self.is_draining
        yield ("workers",), sum(worker.is_up for worker in list(self.workers.values()))
        yield ("worker_restarts",), self.worker_restarts
        for engine in self.engines:
            for device in engine.devices:
                yield ("engine_up", device), engine.is_running
                yield ("engine_restarts", device), engine.restarts
            if gpu := engine.snapshot.gpu:
                yield ("l2_switches", gpu.name), engine.l2_switches
                yield ("device_allocations", gpu.name), gpu.allocations

    def view(self) -> View:
        sources, loaded = self.catalog.sources, {}
        for key, source in sources.items():
            if infos := [
                engine.snapshot.models[key] for engine in self.engines if key in engine.snapshot.models
            ]:
                loaded[key] = served(key, source, infos)
        versions = {key.name: self.catalog.versions(key.name) for key in sources}
        return View(versions, loaded, self.regions, self.is_live, self.is_draining)

    def tell(self) -> None:
        view = self.view()
        for worker in self.workers.values():
            worker.dialogue.tell(view)

    async def publish(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.ask_workers(self.view()), _PUBLISH_SECONDS)

    async def ask_workers(self, question: object) -> None:
        asked = [worker.dialogue.ask(question) for worker in self.workers.values()]
        await asyncio.gather(*asked, return_exceptions=True)

    def link(self) -> None:
        for index, worker in self.workers.items():
            for engine in self.engines:
                engine.link(index, worker.ends.links)

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        self._require_engine()
        async with self.lock:
            self._require_engine()
            yield

    async def load(self, sources: Mapping[ModelKey, ModelSource], replacing: Sequence[ModelKey]) -> None:
        """On every engine that runs, or on none."""
        done = []
        try:
            for engine in self.running:
                await engine.order(Load(sources, replacing))
                done.append(engine)
        except (ModelError, RequestError):
            await _order(done, Unload(tuple(sources)))
            raise

    async def order(self, order: Order, but: Engine | None = None) -> None:
        await _order([engine for engine in self.engines if engine is not but], order)

    async def retire(self, serials: Collection[int]) -> None:
        """Of models or regions that the view has lost. It waits for the requests that use them."""
        await self.publish()
        await self.ask_workers(Retire(serials))

    def _require_engine(self) -> None:
        if not self.running:
            raise unavailable("the engine is loading its models")


async def _order(engines: Iterable[Engine], order: Order) -> None:
    for engine in engines:
        # One that has ended starts again as things are then.
        with suppress(RequestError):
            await engine.order(order)
