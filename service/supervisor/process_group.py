"""The running engines and workers, and the broadcast of changes to them."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from gpu.errors import ModelError
from service.config.credentials import Credentials
from service.config.settings import Settings
from service.ipc.channel import RpcChannel
from service.ipc.children import ChildSockets
from service.ipc.engine_messages import EngineCommand, LoadModels, UnloadModels
from service.ipc.memory import Region
from service.ipc.snapshot import EngineSnapshot, served_model
from service.ipc.view import ModelKey, ServerView
from service.ipc.worker_messages import WaitUntilUnused
from service.metrics.series import Sample
from service.models.source import ModelSource
from service.protocol.errors import RequestError, unavailable
from service.supervisor.catalog import Catalog
from service.supervisor.engine_handle import EngineHandle
from service.supervisor.watchdog import Watchdog

# How long to wait for the workers to take a view. A slower one takes it later, or is replaced.
_PUBLISH_SECONDS = 2


@dataclass
class WorkerHandle:
    """The supervisor's handle on one worker process. `assigned` counts the connections that it was given."""

    sockets: ChildSockets
    rpc: RpcChannel
    watchdog: Watchdog
    is_up: bool = False
    assigned: int = 0


class ProcessGroup:
    """The server's engines and workers, and the state that they share. Hold `lock` to change the models or
    the regions, or to start an engine with them."""

    def __init__(
        self, settings: Settings, catalog: Catalog, worker_count: int, credentials: Credentials
    ) -> None:
        self.credentials = credentials
        self.catalog, self.lock, self._worker_count = catalog, asyncio.Lock(), worker_count
        self.engines = [EngineHandle(index, settings) for index in range(len(settings.devices))]
        self.workers: dict[int, WorkerHandle] = {}
        self.regions: Mapping[str, Region] = {}
        self.worker_restarts, self.is_live, self.is_draining = 0, True, False

    @property
    def running(self) -> list[EngineHandle]:
        return [engine for engine in self.engines if engine.is_running]

    @property
    def is_complete(self) -> bool:
        """Whether every engine and every worker is up."""
        up = sum(worker.is_up for worker in self.workers.values())
        return self.running == self.engines and up == self._worker_count

    def model_keys(self) -> Iterable[ModelKey]:
        return self.catalog.sources.keys()

    def snapshots(self) -> list[EngineSnapshot]:
        return [engine.snapshot for engine in self.engines]

    def process_samples(self) -> Iterator[Sample]:
        """Yields the metrics of the processes themselves."""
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

    def view(self) -> ServerView:
        """Builds the workers' view of the server as it is now."""
        sources, loaded = self.catalog.sources, {}
        for key, source in sources.items():
            if infos := [
                engine.snapshot.models[key] for engine in self.engines if key in engine.snapshot.models
            ]:
                loaded[key] = served_model(key, source, infos)
        versions = {key.name: self.catalog.versions(key.name) for key in sources}
        failures = self.catalog.failures
        return ServerView(versions, loaded, self.regions, self.is_live, self.is_draining, failures)

    def push_view(self) -> None:
        """Sends the workers the current view, without waiting for them."""
        view = self.view()
        for worker in self.workers.values():
            worker.rpc.notify(view)

    def set_credentials(self, credentials: Credentials) -> None:
        """Gives the workers new keys and a new certificate, without waiting for them."""
        self.credentials = credentials
        for worker in self.workers.values():
            worker.rpc.notify(credentials)

    async def publish(self) -> None:
        """Sends the workers the current view, and waits briefly until they use it."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.call_workers(self.view()), _PUBLISH_SECONDS)

    async def call_workers(self, message: object) -> None:
        """Calls every worker and waits for them all. Errors are ignored."""
        asked = [worker.rpc.call(message) for worker in self.workers.values()]
        await asyncio.gather(*asked, return_exceptions=True)

    def link(self) -> None:
        """Connects every worker to every running engine."""
        for index, worker in self.workers.items():
            for engine in self.engines:
                engine.link(index, worker.sockets.links)

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Holds the lock for a change. Raises a 503 if no engine is running."""
        self._require_engine()
        async with self.lock:
            self._require_engine()
            yield

    async def load(self, sources: Mapping[ModelKey, ModelSource], replacing: Sequence[ModelKey]) -> None:
        """Loads models on every running engine, or on none."""
        done = []
        try:
            for engine in self.running:
                await engine.execute(LoadModels(sources, replacing))
                done.append(engine)
        except (ModelError, RequestError):
            await _execute_on(done, UnloadModels(tuple(sources), restoring=replacing))
            raise

    async def execute(self, command: EngineCommand, skip: EngineHandle | None = None) -> None:
        """Sends a command to each engine but `skip`, in turn."""
        await _execute_on([engine for engine in self.engines if engine is not skip], command)

    async def retire(self, serials: Collection[int]) -> None:
        """Publishes a view without these models or regions, and waits for the requests that use them."""
        await self.publish()
        await self.call_workers(WaitUntilUnused(serials))

    def _require_engine(self) -> None:
        if not self.running:
            raise unavailable("the engine is loading its models")


async def _execute_on(engines: Iterable[EngineHandle], command: EngineCommand) -> None:
    for engine in engines:
        # An engine that has ended gets the current state when it restarts.
        with suppress(RequestError):
            await engine.execute(command)
