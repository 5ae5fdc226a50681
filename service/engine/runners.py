"""Runs a batch, on the GPU or on ONNX Runtime's CPU provider."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from gpu.device.streams import Event
from gpu.errors import InputError, KernelError, OutOfMemoryError
from gpu.graph.host import HostModel
from gpu.graph.ir import InputShapes
from gpu.graph.network import with_rows
from gpu.kernels.resample import Preprocessing
from gpu.load.l2_pinning.manager import L2Manager
from gpu.plan.budget import Footprint
from gpu.runtime.executor import Executor, PendingBatch
from gpu.runtime.loaded_program import BatchItem, with_starts
from gpu.runtime.model import ModelInstance
from gpu.runtime.paging import PagedWeights
from service.ipc.engine_messages import ShapePlanned, ShapesReleased
from service.ipc.view import ModelKey
from service.ipc.wire import Infer

# Adds a shape that was planned in the background to the model's cache. Call it on the scheduler's thread.
CommitShape = Callable[[ModelKey], ShapePlanned]


class Runner(Protocol):
    """What a scheduler needs to run one model's batches."""

    @property
    def overlaps(self) -> bool:
        """Whether `launch` returns before the batch has run."""

    @property
    def paged_weights(self) -> PagedWeights | None:
        """The weights that must be held for a batch to run, if they are paged."""

    def streams_for(self, request: Infer) -> int:
        """How many of the device's streams, from the first, can run a request."""

    def prepare(self, batch: Sequence[BatchItem]) -> Future[CommitShape] | None:
        """Starts planning the batch's shape in the background. Returns None if the batch can run at once."""

    def launch(
        self,
        batch: Sequence[BatchItem],
        stream: int,
        is_behind: bool = False,
        only: BatchItem | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> PendingBatch:
        """Launches a prepared batch, or `only` one item. Raises InputError if the model cannot take it.

        It may call `meanwhile` where it would otherwise wait.
        """

    def release_shapes(self, key: ModelKey, unused_since: float) -> tuple[ShapesReleased | None, float]:
        """Drops the later shapes that hold much memory and were last used before that time. Returns the
        report of any, and when the next of those that remain was last used."""


@dataclass(frozen=True)
class GpuRunner:
    """Runs a model on the GPU. Hold the device's lock to launch. With `preprocessing`, it takes JPEGs."""

    instance: ModelInstance
    l2: L2Manager
    executors: Sequence[Executor]
    planner: ThreadPoolExecutor
    preprocessing: Preprocessing | None = None

    @cached_property
    def overlaps(self) -> bool:
        return not self.instance.model.planned.has_host_steps

    @property
    def paged_weights(self) -> PagedWeights | None:
        return self.instance.model.paged

    def streams_for(self, request: Infer) -> int:
        if not (copies := self.instance.copies):
            return 1
        network = self.instance.request.network
        shapes = tuple(request.inputs[spec.name].shape for spec in network.signature.inputs)
        is_planned_at_load = (with_rows(shapes, network.buckets[0]) if request.rows else shapes) in copies[0]
        return 1 + len(copies) * is_planned_at_load

    def prepare(self, batch: Sequence[BatchItem]) -> Future[CommitShape] | None:
        shapes = self._shapes(batch)
        return None if self.instance.find(shapes) else self.planner.submit(self._plan, shapes)

    def launch(
        self,
        batch: Sequence[BatchItem],
        stream: int,
        is_behind: bool = False,
        only: BatchItem | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> PendingBatch:
        if not (program := self.instance.find(self._shapes(batch), stream)):
            raise RuntimeError("the batch was not prepared")
        self.l2.before(self.instance, program)
        pending_batch = self.executors[stream].launch(
            program, [only] if only else batch, self.preprocessing, is_behind, meanwhile
        )
        self.l2.after()
        return pending_batch

    def release_shapes(self, key: ModelKey, unused_since: float) -> tuple[ShapesReleased | None, float]:
        for shapes in (idle := [s for s, at in self.instance.large_shapes().items() if at <= unused_since]):
            self.instance.drop(shapes)
        report = ShapesReleased(key, idle, self._memory()) if idle else None
        return report, min(self.instance.large_shapes().values(), default=math.inf)

    def _memory(self) -> Footprint:
        return self.instance.context.reservations.footprint()

    def _shapes(self, batch: Sequence[BatchItem]) -> InputShapes:
        network, first = self.instance.request.network, batch[0]
        shapes = tuple(first.inputs[spec.name].shape for spec in network.signature.inputs)
        return (
            network.padded(with_rows(shapes, sum(item.rows or 0 for item in batch))) if first.rows else shapes
        )

    def _plan(self, shapes: InputShapes) -> CommitShape:
        started = time.perf_counter()
        try:
            late = self.instance.plan_shape(shapes)
        except OutOfMemoryError as error:
            raise InputError(f"the GPU has too little memory left for that size: {error}") from error
        except KernelError as error:
            raise RuntimeError(str(error)) from error  # unlike other errors of the device, it ends nothing
        program, seconds = late.loaded.program.description, time.perf_counter() - started
        return lambda key: ShapePlanned(key, program, self.instance.keep(late), seconds, self._memory())


@dataclass(frozen=True)
class CpuRunner:
    """Runs a model on ONNX Runtime. A batch has finished when `launch` returns."""

    model: HostModel
    overlaps: bool = False
    paged_weights: None = None

    def streams_for(self, request: Infer) -> int:
        return 1

    def release_shapes(self, key: ModelKey, unused_since: float) -> tuple[None, float]:
        return None, math.inf

    def prepare(self, batch: Sequence[BatchItem]) -> None:
        """Does nothing, since ONNX Runtime takes any shape as it comes."""

    def launch(
        self,
        batch: Sequence[BatchItem],
        stream: int,
        is_behind: bool = False,
        only: BatchItem | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> PendingBatch:
        batch = [only] if only else batch
        feeds, *others = inputs = [item.tensors for item in batch]
        if others:
            feeds = {name: np.concatenate([tensors[name] for tensors in inputs]) for name in feeds}
        results = self.model.run(feeds, list(dict.fromkeys(name for item in batch for name in item.outputs)))
        for start, item in with_starts(batch):
            for name in item.outputs:
                item.take_rows(name, results[name], start)
        return PendingBatch(Event())
