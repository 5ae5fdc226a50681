"""Starts each engine and each worker, and replaces it when it exits or stalls."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from gpu.errors import UserError
from service.config.settings import Settings
from service.ipc.activity import last_activity
from service.ipc.channel import Channel, RpcChannel
from service.ipc.children import ChildProcesses
from service.ipc.counters import SharedCounters
from service.ipc.engine_messages import ShapePlanned, StartEngine, UnloadModels
from service.ipc.worker_messages import StartWorker
from service.protocol.errors import RequestError
from service.supervisor.engine_handle import EngineHandle
from service.supervisor.process_group import ProcessGroup, WorkerHandle
from service.supervisor.watchdog import Backoff, Watchdog, end_process

log = logging.getLogger(__name__)

# A process has no heartbeat while it starts, which may take this many times --stall-timeout.
_START_FACTOR = 20
_BROKEN = "its file had changed, or no longer loaded, when an engine restarted; the log has the details"


@dataclass(frozen=True)
class ProcessMonitor:
    """Starts each child process and restarts it when it exits or stalls. Each `supervise_` method runs until
    it is cancelled, and raises UserError after too many restarts."""

    children: ChildProcesses
    group: ProcessGroup
    shared_counters: SharedCounters
    settings: Settings

    async def supervise_engine(self, engine: EngineHandle, on_shape: Callable[[ShapePlanned], None]) -> None:
        """Keeps one engine running. A failure of its first load is raised at once. A failure while it
        ran a request does not count towards the limit, so no request can end the server."""
        backoff = Backoff(engine.title, self.settings.max_restarts)
        process = self.children.layout.workers + engine.index
        watchdog = Watchdog(self.shared_counters.heartbeats(process), self.settings.stall_timeout)
        while True:
            try:
                await self._start(engine)
            except UserError as error:
                if not engine.has_loaded:
                    raise
                cause, seconds, was_busy = str(error), 0.0, False
            else:
                started = time.monotonic()
                cause = await watchdog.until_over(engine.listen(on_shape))
                seconds = time.monotonic() - started
                was_busy = bool(
                    last_activity(self.shared_counters.activity(process), self.settings.stall_timeout)
                )
            await engine.stop()
            self.shared_counters.reset_process(process)
            pause_seconds = backoff.pause_seconds(cause, seconds, counts=not was_busy)
            log.error("Restarting %s, since %s%s.", engine.title, cause, " while it ran a request" * was_busy)
            await asyncio.sleep(pause_seconds)
            self.children.engines[engine.index] = self.children.new_engine(engine.index)
            engine.restarts += 1

    async def supervise_worker(self, start: StartWorker, handle: Callable[[Any], Awaitable[object]]) -> None:
        """Keeps one worker running. Only failures to start count towards the limit, so no request can end the
        server."""
        group = self.group
        index = start.index
        backoff = Backoff("a worker", max(1, self.settings.max_restarts))
        while True:
            child = self.children.workers[index]
            rpc = RpcChannel(await Channel.open(child.sockets.control.dup()), handle)
            watchdog = Watchdog(self.shared_counters.heartbeats(index)[:1], self.settings.stall_timeout)
            try:
                cause = await self._serve(WorkerHandle(child.sockets, rpc, watchdog), start)
                seconds = math.inf
            except (RequestError, TimeoutError) as error:
                cause, seconds = f"it did not start: {str(error) or 'it took too long'}", 0
            rpc.close()
            await end_process(child)
            self.shared_counters.reset_process(index)
            pause_seconds = backoff.pause_seconds(cause, seconds)
            log.error("Replacing worker %d, since %s.", index, cause)
            await asyncio.sleep(pause_seconds)
            self.children.workers[index] = self.children.new_worker()
            group.worker_restarts += 1

    async def _start(self, engine: EngineHandle) -> None:
        """Starts an engine. They start one at a time, so that later ones find the first's kernels and
        measurements."""
        group, settings = self.group, engine.settings
        limit = _START_FACTOR * settings.stall_timeout + settings.tune_budget * (settings.planner == "tuned")
        async with group.lock:
            # A model's file may have been replaced or damaged since it was loaded.
            skip_broken, sources = engine.has_loaded, group.catalog.sources
            regions = tuple(group.regions.values())
            start = StartEngine(
                engine.index, engine.suffix, self.children.layout, settings, sources, regions, skip_broken
            )
            try:
                async with asyncio.timeout(limit if engine.has_loaded else None):
                    await engine.start(self.children.engines[engine.index], start)
            except TimeoutError:
                raise UserError(f"it had not loaded after {limit:g} s") from None
            if broken := tuple(sources.keys() - engine.snapshot.models.keys()):
                if len(broken) == len(sources) and not settings.model_control:
                    raise UserError("the files of all models have changed, or no longer load")
                group.catalog.replace(broken, {})
                for key in broken:
                    group.catalog.failures.setdefault(key.name, {})[key.version] = _BROKEN
                await group.retire([key.serial for key in broken])
                await group.execute(UnloadModels(broken), skip=engine)
            await group.publish()
        group.link()

    async def _serve(self, worker: WorkerHandle, start: StartWorker) -> str:
        """Starts a worker and waits until it exits or stalls. Returns which it was."""
        group, index = self.group, start.index
        # Until every engine has detached, one may still write to the previous worker's memory.
        while any(index in engine.attached for engine in group.engines):
            await asyncio.sleep(0.01)
        group.workers[index] = worker
        try:
            group.link()
            async with asyncio.timeout(_START_FACTOR * self.settings.stall_timeout):
                await worker.rpc.call(replace(start, view=group.view(), credentials=group.credentials))
            worker.is_up = True
            return await worker.watchdog.until_over(asyncio.shield(worker.rpc.ended))
        finally:
            del group.workers[index]
