"""`convserve serve`: listen, load, serve, drain."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass

import uvloop

from gpu.errors import UserError
from service.config.credentials import Credentials
from service.config.logs import say
from service.config.settings import Settings
from service.ipc.children import Family
from service.ipc.counters import Ledger
from service.ipc.engine_messages import ShapePlanned
from service.ipc.memory import SharedMemory
from service.ipc.snapshot import Snapshot
from service.ipc.view import ModelKey, View
from service.ipc.worker_messages import Begin, Drain
from service.metrics.collector import Metrics
from service.models.source import ModelSource, repositories_among, resolve_models
from service.supervisor.catalog import Catalog
from service.supervisor.control_handler import Desk
from service.supervisor.listener import address_of, deal, listen, reserve_for_grpc
from service.supervisor.model_control import ModelControl
from service.supervisor.monitor import Keepers
from service.supervisor.notify import notify
from service.supervisor.process_group import Crew

log = logging.getLogger(__name__)

# Liveness fails for this long before a server that has given up exits, so that a probe can see why.
_LAST_WORDS_SECONDS = 5
# What a worker gets beyond --drain-timeout to send its last answers, and an engine to release the GPU.
_FLUSH_SECONDS, _EXIT_SECONDS = 3, 10
# Words the start-up summary, from the first engine's state, the models, the URL and a line on the processes.
Summarize = Callable[[Snapshot, Mapping[ModelKey, ModelSource], str, str], str]


def serve(family: Family, models: Sequence[str], settings: Settings, summarize: Summarize) -> None:
    credentials, repositories = Credentials.read(settings), repositories_among(models)
    if settings.model_control and not repositories:
        raise UserError("--model-control needs a repository among the models: a folder of NAME/1/model.onnx")
    # A port that is taken is reported before a long download, not after it.
    with (
        listen(settings.host, settings.port) as http,
        reserve_for_grpc(settings.host, settings.grpc_port) as grpc,
    ):
        ledger = Ledger(SharedMemory(family.memory_descriptor), family.layout)
        crew = Crew(settings, Catalog(resolve_models(models, settings), ledger), family.layout.workers)
        metrics = Metrics(crew, ledger, settings.triton_metrics)
        desk = Desk(crew, metrics, ModelControl(crew, repositories, settings))
        keepers = Keepers(family, crew, ledger, settings)
        uvloop.run(_Server(keepers, metrics, desk, credentials, http, grpc, summarize).run())


@dataclass(frozen=True)
class _Server:
    keepers: Keepers
    metrics: Metrics
    desk: Desk
    credentials: Credentials
    http: socket.socket
    grpc: socket.socket | None
    summarize: Summarize

    async def run(self) -> None:
        crew, signals = self.keepers.crew, asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        duties = [asyncio.create_task(duty) for duty in self._duties()]
        announcing, stopping = asyncio.create_task(self._announce()), asyncio.create_task(self._stop(signals))
        try:
            done, _ = await asyncio.wait([*duties, stopping], return_when=asyncio.FIRST_COMPLETED)
            if announcing.done() and not stopping.done():
                crew.is_live = False
                await crew.publish()
                await asyncio.wait([stopping], timeout=_LAST_WORDS_SECONDS)
            for task in done:
                task.result()
        finally:
            for task in (tasks := [*duties, announcing, stopping]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(engine.stop(_EXIT_SECONDS * engine.is_running) for engine in crew.engines))

    def _duties(self) -> Iterator[Coroutine[None, None, None]]:
        keepers, layout = self.keepers, self.keepers.family.layout
        for index in range(layout.workers):
            address = address_of(self.grpc) if self.grpc else None
            begin = Begin(index, keepers.settings, layout, self.credentials, address, View())
            yield keepers.keep_worker(begin, self.desk.answer)
        for engine in keepers.crew.engines:
            yield keepers.keep_engine(engine, self._planned)
        yield deal(self.http, keepers.crew, keepers.ledger)

    def _planned(self, shape: ShapePlanned) -> None:
        self.metrics.planned(shape)
        self.keepers.crew.tell()

    async def _announce(self) -> None:
        crew = self.keepers.crew
        while not crew.is_complete:
            await asyncio.sleep(0.01)
        # A full collection of all that start-up has made would now and then stall new connections.
        gc.collect()
        gc.freeze()
        async with crew.lock:
            await crew.publish()
            url = f"http{'s' * bool(self.credentials.certificate)}://{address_of(self.http, to_connect=True)}"
            counts = {"worker": len(crew.workers), "engine": len(crew.engines)}
            staff = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items())
            staff += f"; gRPC at {address_of(self.grpc, to_connect=True)}" if self.grpc else ""
            say(self.summarize(crew.engines[0].snapshot, crew.catalog.sources, url, f"with {staff}"))
            notify(READY=1, STATUS=f"Ready at {url}")

    async def _stop(self, signals: asyncio.Semaphore) -> None:
        """The first signal drains, and a second one cuts that short."""
        await signals.acquire()
        crew, seconds = self.keepers.crew, self.keepers.settings.drain_timeout
        log.info("Stopping, once the requests under way are answered.")
        notify(STOPPING=1, STATUS="Draining")
        crew.is_draining = True
        crew.tell()
        ends = [asyncio.create_task(end) for end in (crew.ask_workers(Drain()), signals.acquire())]
        await asyncio.wait(ends, timeout=seconds + _FLUSH_SECONDS, return_when=asyncio.FIRST_COMPLETED)
