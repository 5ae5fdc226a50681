"""The engine's models and the lanes that run them, and changing them while they serve."""

import ctypes
import gc
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from gpu.errors import DeviceError, UserError
from service.console import progress_bars
from service.engine.batcher import Limits
from service.engine.lane import Lane
from service.engine.loading import Loaded, Loader
from service.engine.messages import Changed, Infer, Load, LoadFailed, Message, ModelKey, Unload
from service.engine.shared_memory import SharedMemory
from service.models.source import ModelSource

log = logging.getLogger(__name__)


class Fleet:
    """Each device has a lane, so that a slow model on the CPU does not hold up the GPU."""

    def __init__(self, loader: Loader, memory: SharedMemory, send: Callable[[Message], None]) -> None:
        self._loader, self._send = loader, send
        self._lanes = {"cpu": Lane(None, memory, send)}
        if gpu := loader.gpu:
            self._lanes[gpu.name] = Lane(gpu, memory, send)
        self._lane_of: dict[ModelKey, Lane] = {}

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()

    def submit(self, request: Infer) -> None:
        self._lane_of[request.model].submit(request)

    def cancel(self, request_id: int) -> None:
        for lane in self._lanes.values():
            lane.cancel(request_id)

    def admit(self, sources: Mapping[ModelKey, ModelSource], loaded: Mapping[ModelKey, Loaded]) -> Changed:
        for key, model in loaded.items():
            lane = self._lane_of[key] = self._lanes[model.info.plan.device]
            lane.add(key, model.runner, Limits(model.info.max_rows, sources[key].settings.max_batch_delay))
        return Changed({key: model.info for key, model in loaded.items()}, (), self._loader.gpu_state())

    def change(self, order: Load | Unload) -> None:
        """It always answers, unless the GPU is lost."""
        answer: Message
        try:
            answer = self._carry_out(order)
        except UserError as error:
            answer = LoadFailed(str(error))
        except Exception as error:
            log.exception("A change of models failed")
            answer = LoadFailed(f"the engine failed: {error}")
        try:
            if gpu := self._loader.gpu:
                with gpu.turn:
                    gpu.synchronize()
        except DeviceError:
            log.exception("The engine failed")
            os._exit(1)
        return_host_memory()
        self._send(answer)

    def _carry_out(self, order: Load | Unload) -> Changed:
        with progress_bars() as progress:
            if isinstance(order, Load):
                return self.admit(order.sources, self._loader.load(order.sources, progress, order.replacing))
            for key in self._lane_of.keys() & set(order.keys):
                self._lane_of.pop(key).remove(key)
            self._loader.unload(order.keys, progress)
        return Changed({}, order.keys, self._loader.gpu_state())


def return_host_memory() -> None:
    """Left alone, glibc keeps much of what reading a model has freed."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
