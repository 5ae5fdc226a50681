"""The engine's core: routes requests to the schedulers, and loads and unloads models while they serve."""

import ctypes
import gc
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from gpu.errors import DeviceError, UserError
from gpu.graph.onnx_file import DYNAMIC
from service.config.logs import progress_bars
from service.engine.batcher import BatchLimits
from service.engine.batches import ScheduledModel
from service.engine.inbox import ThreadInbox
from service.engine.loading import EngineLoader, EngineModel
from service.engine.scheduler import DeviceSchedule, Scheduler, exit_on_error
from service.engine.worker_connections import WorkerConnections
from service.ipc.activity import RECORD_CELLS
from service.ipc.counters import SharedCounters
from service.ipc.engine_messages import (
    ChangeApplied,
    ChangeFailed,
    EngineCommand,
    EngineReport,
    LoadModels,
    ModelInfo,
    PinningChanged,
    SetRegions,
)
from service.ipc.memory import SERVER_BLOCK, Region, SharedMemory
from service.ipc.view import ModelKey
from service.ipc.wire import Infer, Reply
from service.models.shape_graph import read_shape_graph
from service.models.source import ModelSource

log = logging.getLogger(__name__)

_SHARING_POLL_SECONDS = 1


class EngineCore:
    """Owns the engine's models and schedulers. The CPU and the GPU each have a scheduler, so that a slow
    model on the CPU does not hold up the GPU."""

    def __init__(
        self,
        loader: EngineLoader,
        memory: SharedMemory,
        shared_counters: SharedCounters,
        process: int,
        connections: WorkerConnections,
        report: Callable[[EngineReport], None],
    ) -> None:
        self._loader, self._memory, self._counters, self._process = loader, memory, shared_counters, process
        self._reply, self._report = connections.reply, report
        devices = [None, gpu] if (gpu := loader.gpu) else [None]
        heartbeats, records = shared_counters.heartbeats(process), shared_counters.activity(process)
        self._schedulers = [
            Scheduler(
                device,
                memory,
                heartbeats[n + 1 : n + 2],
                records[2 * RECORD_CELLS * n :][: 2 * RECORD_CELLS],
                self._reply,
                report,
                connections if device is gpu else ThreadInbox(),
                loader.schedule if device else DeviceSchedule(),
            )
            for n, device in enumerate(devices)
        ]
        self._scheduler_of: dict[int, Scheduler] = {}
        self._pins: dict[int, ExitStack] = {}
        self._changing = threading.Lock()

    @contextmanager
    def following_sharing(self) -> Iterator[None]:
        """Looks for other processes on the GPU for the length of the block, but not during a change."""
        has_ended = threading.Event()

        def follow() -> None:
            with exit_on_error():
                while not has_ended.wait(_SHARING_POLL_SECONDS):
                    with self._changing:
                        if policy := self._loader.follow_sharing():
                            self._report(PinningChanged(policy))

        (thread := threading.Thread(target=follow, name="sharing")).start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    def close(self) -> None:
        for scheduler in self._schedulers:
            scheduler.close()
        self.set_regions(())

    def submit(self, request: Infer) -> None:
        """Passes a request to its model's scheduler, or replies with an error."""
        if not ((scheduler := self._scheduler_of.get(request.model)) and scheduler.submit(request)):
            self._reply([Reply(request.id, "invalid", "its model or its shared memory region is gone")])

    def cancel(self, request_id: int) -> None:
        for scheduler in self._schedulers:
            scheduler.cancel(request_id)

    def add_models(
        self, sources: Mapping[ModelKey, ModelSource], loaded: Mapping[ModelKey, EngineModel]
    ) -> ChangeApplied:
        """Gives each loaded model to the scheduler of its device."""
        for key, model in loaded.items():
            scheduler = self._scheduler_of[key.serial] = self._schedulers[bool(model.info.plan.programs)]
            scheduled = ScheduledModel(key, model.runner, self._counters.row(key.slot, self._process))
            scheduler.add(scheduled, BatchLimits(model.info.max_rows, sources[key].settings.max_batch_delay))
        infos = {key: _for_workers(sources[key], model.info) for key, model in loaded.items()}
        return ChangeApplied(infos, (), self._loader.gpu_state())

    def set_regions(self, regions: Collection[Region]) -> None:
        """Maps and page-locks these clients' regions, and drops all others. A region that cannot be
        page-locked still works, more slowly."""
        for serial in self._pins.keys() - {region.serial for region in regions}:
            self._pins.pop(serial).close()
        self._memory.set_regions(regions)
        for serial in self._memory.blocks.keys() - self._pins.keys() - {SERVER_BLOCK}:
            self._pins[serial] = ExitStack()
            with suppress(DeviceError):
                if gpu := self._loader.gpu:
                    self._pins[serial].enter_context(gpu.page_locked(self._memory.blocks[serial]))

    def change(self, command: EngineCommand) -> None:
        """Carries out a command from the supervisor. It always reports the result, unless the GPU is lost."""
        with self._changing:
            self._report(self._result(command))

    def _result(self, command: EngineCommand) -> EngineReport:
        report: EngineReport
        try:
            report = self._apply(command)
        except UserError as error:
            report = ChangeFailed(str(error))
        except Exception as error:
            log.exception("A change of models failed")
            report = ChangeFailed(f"the engine failed: {error}")
        with exit_on_error():
            if gpu := self._loader.gpu:
                gpu.synchronize()
        release_host_memory()
        return report

    def _apply(self, command: EngineCommand) -> ChangeApplied:
        if isinstance(command, SetRegions):
            self.set_regions(command.regions)
            return ChangeApplied({}, (), self._loader.gpu_state())
        with progress_bars() as progress:
            if isinstance(command, LoadModels):
                return self.add_models(
                    command.sources, self._loader.load(command.sources, progress, command.replacing)
                )
            for serial in self._scheduler_of.keys() & {key.serial for key in command.keys}:
                self._scheduler_of.pop(serial).remove(serial)
            self._loader.unload(command.keys, progress, command.restoring)
        return ChangeApplied({}, command.keys, self._loader.gpu_state())


def _for_workers(source: ModelSource, info: ModelInfo) -> ModelInfo:
    """A model's report, with its shape graph if its signature does not give the size of its outputs. It also
    logs where the config.pbtxt contradicts the file."""
    for mismatch in info.interface(source).mismatches:
        log.warning("%s: its config.pbtxt does not fit its file, which counts: %s.", source.title, mismatch)
    specs = (*info.signature.inputs, *info.signature.outputs)
    if all(spec.dims is not None and DYNAMIC not in spec.dims[info.mergeable :] for spec in specs):
        return info
    return replace(info, shape_graph=read_shape_graph(source.path))


def release_host_memory() -> None:
    """Returns freed heap memory to the system. glibc would keep much of what reading a model has freed."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
