"""Starting each engine and each worker, and replacing it when it ends or stalls."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from gpu.errors import UserError
from service.config.settings import Settings
from service.ipc.channel import Channel, Dialogue
from service.ipc.children import Family
from service.ipc.counters import Ledger
from service.ipc.engine_messages import ShapePlanned, Start, Unload
from service.ipc.worker_messages import Begin
from service.protocol.errors import RequestError
from service.supervisor import watchdog
from service.supervisor.engine_handle import Engine
from service.supervisor.process_group import Crew, Worker
from service.supervisor.watchdog import Backoff, Watch

log = logging.getLogger(__name__)

# A start has no pulse, and may take this many times --stall-timeout.
_START_FACTOR = 20


@dataclass(frozen=True)
class Keepers:
    """A keeper runs until it is cancelled, and raises UserError if it gives up."""

    family: Family
    crew: Crew
    ledger: Ledger
    settings: Settings

    async def keep_engine(self, engine: Engine, on_shape: Callable[[ShapePlanned], None]) -> None:
        backoff = Backoff(engine.title, self.settings.max_restarts)
        process = self.family.layout.workers + engine.index
        watch = Watch(self.ledger.pulses(process), self.settings.stall_timeout)
        while True:
            try:
                await self._start(engine)
            except UserError as error:
                if not engine.has_loaded:
                    raise
                cause, seconds = str(error), 0.0
            else:
                started = time.monotonic()
                cause, seconds = await watch.until_over(engine.listen(on_shape)), time.monotonic() - started
            await engine.stop()
            self.ledger.forget(process)
            pause_seconds = backoff.pause_seconds(cause, seconds)
            log.error("Restarting %s, since %s.", engine.title, cause)
            await asyncio.sleep(pause_seconds)
            self.family.engines[engine.index] = self.family.new_engine()
            engine.restarts += 1

    async def keep_worker(self, begin: Begin, answer: Callable[[Any], Awaitable[object]]) -> None:
        """Only failures to start count towards the limit, so no request can end the server."""
        crew, index, backoff = self.crew, begin.index, Backoff("a worker", max(1, self.settings.max_restarts))
        while True:
            child = self.family.workers[index]
            dialogue = Dialogue(await Channel.open(child.ends.control.dup()), answer)
            watch = Watch(self.ledger.pulses(index)[:1], self.settings.stall_timeout)
            try:
                cause, seconds = await self._serve(Worker(child.ends, dialogue, watch), begin), math.inf
            except (RequestError, TimeoutError) as error:
                cause, seconds = f"it did not start: {str(error) or 'it took too long'}", 0
            dialogue.close()
            await watchdog.end(child)
            self.ledger.forget(index)
            pause_seconds = backoff.pause_seconds(cause, seconds)
            log.error("Replacing worker %d, since %s.", index, cause)
            await asyncio.sleep(pause_seconds)
            self.family.workers[index] = self.family.new_worker()
            crew.worker_restarts += 1

    async def _start(self, engine: Engine) -> None:
        """One at a time, so that later engines find the kernels and measurements of the first."""
        crew, settings = self.crew, engine.settings
        limit = _START_FACTOR * settings.stall_timeout + settings.tune_budget * (settings.planner == "tuned")
        async with crew.lock:
            # A repository's file may have been replaced by a broken one since it was loaded.
            skip_broken, sources = engine.has_loaded and settings.model_control, crew.catalog.sources
            regions = tuple(crew.regions.values())
            start = Start(
                engine.index, engine.suffix, self.family.layout, settings, sources, regions, skip_broken
            )
            try:
                async with asyncio.timeout(limit if engine.has_loaded else None):
                    await engine.start(self.family.engines[engine.index], start)
            except TimeoutError:
                raise UserError(f"it had not loaded after {limit:g} s") from None
            if broken := tuple(sources.keys() - engine.snapshot.models.keys()):
                crew.catalog.replace(broken, {})
                await crew.retire([key.serial for key in broken])
                await crew.order(Unload(broken), but=engine)
            await crew.publish()
        crew.link()

    async def _serve(self, worker: Worker, begin: Begin) -> str:
        """Returns why it is over."""
        crew, index = self.crew, begin.index
        # Until then, an engine may still write to the memory of the worker before.
        while any(index in engine.attached for engine in crew.engines):
            await asyncio.sleep(0.01)
        crew.workers[index] = worker
        try:
            crew.link()
            async with asyncio.timeout(_START_FACTOR * self.settings.stall_timeout):
                await worker.dialogue.ask(replace(begin, view=crew.view()))
            worker.is_up = True
            return await worker.watch.until_over(asyncio.shield(worker.dialogue.ended))
        finally:
            del crew.workers[index]
