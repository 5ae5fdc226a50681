"""The engine's models and the lanes that run them, and changing them while they serve."""

import ctypes
import gc
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress

from gpu.errors import DeviceError, UserError
from service.config.logs import progress_bars
from service.engine.batcher import Limits
from service.engine.loading import Loaded, Loader
from service.engine.scheduler import Bell, Lane, Tenant, ending_the_process
from service.engine.worker_connections import Switchboard
from service.ipc.counters import Ledger
from service.ipc.engine_messages import Changed, KeepRegions, Load, LoadFailed, Order, Report
from service.ipc.memory import OWN_BLOCK, Region, SharedMemory
from service.ipc.view import ModelKey
from service.ipc.wire import Infer, Reply
from service.models.source import ModelSource

log = logging.getLogger(__name__)


class Fleet:
    """Each device has a lane, so that a slow model on the CPU does not hold up the GPU."""

    def __init__(
        self,
        loader: Loader,
        memory: SharedMemory,
        ledger: Ledger,
        process: int,
        switchboard: Switchboard,
        report: Callable[[Report], None],
    ) -> None:
        self._loader, self._memory, self._ledger, self._process = loader, memory, ledger, process
        self._reply, self._report = switchboard.reply, report
        devices, pulses = [None, gpu] if (gpu := loader.gpu) else [None], ledger.pulses(process)
        self._lanes = [
            Lane(
                device,
                memory,
                pulses[n : n + 1],
                self._reply,
                report,
                switchboard if device is gpu else Bell(),
            )
            for n, device in enumerate(devices, 1)
        ]
        self._lane_of: dict[int, Lane] = {}
        self._pins: dict[int, ExitStack] = {}

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
        self.keep_regions(())

    def submit(self, request: Infer) -> None:
        if not ((lane := self._lane_of.get(request.model)) and lane.submit(request)):
            self._reply([Reply(request.id, "invalid", "its model or its shared memory region is gone")])

    def cancel(self, request_id: int) -> None:
        for lane in self._lanes:
            lane.cancel(request_id)

    def admit(self, sources: Mapping[ModelKey, ModelSource], loaded: Mapping[ModelKey, Loaded]) -> Changed:
        for key, model in loaded.items():
            lane = self._lane_of[key.serial] = self._lanes[bool(model.info.plan.programs)]
            tenant = Tenant(key, model.runner, self._ledger.account(key.slot, self._process))
            lane.add(tenant, Limits(model.info.max_rows, sources[key].settings.max_batch_delay))
        return Changed({key: model.info for key, model in loaded.items()}, (), self._loader.gpu_state())

    def keep_regions(self, regions: Collection[Region]) -> None:
        """A region that cannot be page-locked still works, more slowly."""
        for serial in self._pins.keys() - {region.serial for region in regions}:
            self._pins.pop(serial).close()
        self._memory.keep_regions(regions)
        for serial in self._memory.blocks.keys() - self._pins.keys() - {OWN_BLOCK}:
            self._pins[serial] = ExitStack()
            with suppress(DeviceError):
                if gpu := self._loader.gpu:
                    self._pins[serial].enter_context(gpu.pinned(self._memory.blocks[serial]))

    def change(self, order: Order) -> None:
        """It always answers, unless the GPU is lost."""
        answer: Report
        try:
            answer = self._carry_out(order)
        except UserError as error:
            answer = LoadFailed(str(error))
        except Exception as error:
            log.exception("A change of models failed")
            answer = LoadFailed(f"the engine failed: {error}")
        with ending_the_process():
            if gpu := self._loader.gpu:
                with gpu.turn:
                    gpu.synchronize()
        return_host_memory()
        self._report(answer)

    def _carry_out(self, order: Order) -> Changed:
        if isinstance(order, KeepRegions):
            self.keep_regions(order.regions)
            return Changed({}, (), self._loader.gpu_state())
        with progress_bars() as progress:
            if isinstance(order, Load):
                return self.admit(order.sources, self._loader.load(order.sources, progress, order.replacing))
            for serial in self._lane_of.keys() & {key.serial for key in order.keys}:
                self._lane_of.pop(serial).remove(serial)
            self._loader.unload(order.keys, progress)
        return Changed({}, order.keys, self._loader.gpu_state())


def return_host_memory() -> None:
    """Left alone, glibc keeps much of what reading a model has freed."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
