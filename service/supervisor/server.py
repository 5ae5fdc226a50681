"""The supervisor's main loop: listen, load, serve, drain."""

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
from service.ipc.children import ChildProcesses
from service.ipc.counters import SharedCounters
from service.ipc.engine_messages import ShapePlanned
from service.ipc.memory import SharedMemory
from service.ipc.snapshot import EngineSnapshot
from service.ipc.view import ModelKey, ServerView
from service.ipc.worker_messages import Drain, StartWorker
from service.metrics.collector import MetricsCollector
from service.models.source import ModelSource, repositories_among, resolve_models
from service.supervisor.catalog import Catalog
from service.supervisor.control_handler import ControlHandler
from service.supervisor.listener import accept_connections, address_of, listen, reserve_for_grpc
from service.supervisor.model_control import ModelControl
from service.supervisor.monitor import ProcessMonitor
from service.supervisor.notify import notify
from service.supervisor.on_demand import OnDemandLoader
from service.supervisor.process_group import ProcessGroup

log = logging.getLogger(__name__)

# Liveness fails for this long before a server that has given up exits, so that a probe can see why.
_FAILED_LIVENESS_SECONDS = 5
# What a worker gets beyond --drain-timeout to send its last answers, and an engine to release the GPU.
_FLUSH_SECONDS, _EXIT_SECONDS = 3, 10
# Makes the start-up summary from the first engine's state, the models, the URL and a line on the processes.
Summarize = Callable[[EngineSnapshot, Mapping[ModelKey, ModelSource], str, str], str]


def serve(children: ChildProcesses, models: Sequence[str], settings: Settings, summarize: Summarize) -> None:
    """Runs the server until it is stopped. Raises UserError if it cannot start, or gives up on a process."""
    credentials, repositories = Credentials.read(settings), repositories_among(models)
    if (settings.model_control or settings.load_on_demand) and not repositories:
        flag = "--model-control" if settings.model_control else "--load-on-demand"
        raise UserError(f"{flag} needs a repository among the models: a folder of NAME/1/model.onnx")
    if settings.idle_unload and not settings.load_on_demand:
        raise UserError("--idle-unload unloads only what a request loaded; add --load-on-demand")
    # A port that is taken is reported before a long download, not after it.
    with (
        listen(settings.host, settings.port) as http,
        reserve_for_grpc(settings.host, settings.grpc_port) as grpc,
    ):
        shared_counters = SharedCounters(SharedMemory(children.memory_descriptor), children.layout)
        unsupported: dict[str, str] = {}
        sources = resolve_models(models, settings, unsupported, settings.load_on_demand)
        catalog = Catalog(map(ModelSource.fingerprinted, sources), shared_counters)
        catalog.failures = {name: {"": reason} for name, reason in unsupported.items()}
        group = ProcessGroup(settings, catalog, children.layout.workers, credentials)
        metrics = MetricsCollector(group, shared_counters, settings.triton_metrics)
        control = ModelControl(group, repositories, settings)
        handler = ControlHandler(group, metrics, control, OnDemandLoader(group, control, shared_counters))
        monitor = ProcessMonitor(children, group, shared_counters, settings)
        uvloop.run(_Server(monitor, metrics, handler, http, grpc, summarize).run())


@dataclass(frozen=True)
class _Server:
    """The supervisor's tasks, from start-up to shutdown."""

    monitor: ProcessMonitor
    metrics: MetricsCollector
    handler: ControlHandler
    http: socket.socket
    grpc: socket.socket | None
    summarize: Summarize

    async def run(self) -> None:
        group, signals = self.monitor.group, asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload_credentials)
        main_tasks = [asyncio.create_task(task) for task in self._main_tasks()]
        announcing, stopping = asyncio.create_task(self._announce()), asyncio.create_task(self._stop(signals))
        try:
            done, _ = await asyncio.wait([*main_tasks, stopping], return_when=asyncio.FIRST_COMPLETED)
            if announcing.done() and not stopping.done():
                group.is_live = False
                await group.publish()
                await asyncio.wait([stopping], timeout=_FAILED_LIVENESS_SECONDS)
            for task in done:
                task.result()
        finally:
            for task in (tasks := [*main_tasks, announcing, stopping]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(
                *(engine.stop(_EXIT_SECONDS * engine.is_running) for engine in group.engines)
            )

    def _main_tasks(self) -> Iterator[Coroutine[None, None, None]]:
        monitor, layout = self.monitor, self.monitor.children.layout
        for index in range(layout.workers):
            address = address_of(self.grpc) if self.grpc else None
            start = StartWorker(
                index, monitor.settings, layout, monitor.group.credentials, address, ServerView()
            )
            yield monitor.supervise_worker(start, self.handler.handle)
        for engine in monitor.group.engines:
            yield monitor.supervise_engine(engine, self._planned)
        if idle_seconds := monitor.settings.idle_unload:
            yield self.handler.on_demand.unload_idle(idle_seconds)
        yield accept_connections(self.http, monitor.group, monitor.shared_counters)

    def _reload_credentials(self) -> None:
        """Reads the key file and the certificate again. If either is unusable, both stay as they were."""
        settings = self.monitor.settings
        if not (settings.api_key_file or settings.tls_cert):
            log.info("SIGHUP changes nothing, since there is no key file and no certificate.")
            return
        try:
            self.monitor.group.set_credentials(Credentials.read(settings))
        except UserError as error:
            log.error("Keeping the keys and the certificate as they were: %s", error)
        else:
            log.info("Read the keys and the certificate again.")

    def _planned(self, shape: ShapePlanned) -> None:
        self.metrics.planned(shape)
        self.monitor.group.push_view()

    async def _announce(self) -> None:
        """Prints the summary and notifies systemd, once every process is up."""
        group = self.monitor.group
        while not group.is_complete:
            await asyncio.sleep(0.01)
        # A full collection of all that start-up has made would now and then stall new connections.
        gc.collect()
        gc.freeze()
        async with group.lock:
            await group.publish()
            url = (
                f"http{'s' * bool(group.credentials.certificate)}://{address_of(self.http, to_connect=True)}"
            )
            counts = {"worker": len(group.workers), "engine": len(group.engines)}
            processes = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items())
            processes += f"; gRPC at {address_of(self.grpc, to_connect=True)}" if self.grpc else ""
            say(self.summarize(group.engines[0].snapshot, group.catalog.sources, url, f"with {processes}"))
            notify(READY=1, STATUS=f"Ready at {url}")

    async def _stop(self, signals: asyncio.Semaphore) -> None:
        """Waits for a signal, then drains the workers. A second signal cuts the drain short."""
        await signals.acquire()
        group, seconds = self.monitor.group, self.monitor.settings.drain_timeout
        log.info("Stopping, once the requests in flight are answered.")
        notify(STOPPING=1, STATUS="Draining")
        group.is_draining = True
        group.push_view()
        ends = [asyncio.create_task(end) for end in (group.call_workers(Drain()), signals.acquire())]
        await asyncio.wait(ends, timeout=seconds + _FLUSH_SECONDS, return_when=asyncio.FIRST_COMPLETED)
