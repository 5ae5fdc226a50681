"""Running a batch: on the GPU, or on ONNX Runtime's CPU provider."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpu.errors import InputError, KernelError, OutOfMemoryError
from gpu.graph.host import HostModel
from gpu.graph.ir import InputShapes
from gpu.graph.network import with_rows
from gpu.graph.tensors import Array
from gpu.runtime.finite import is_known_finite
from gpu.runtime.pinning import L2Owner
from gpu.runtime.shapes import ShapeCache
from service.engine.messages import ModelKey, ShapePlanned


@dataclass(frozen=True)
class Work:
    """One caller's part of a batch. A runner fills the outputs, and sets those that are None."""

    inputs: Mapping[str, Array]
    outputs: dict[str, Array | None]
    rows: int | None


# Finishes, on the thread that runs the batches, what was prepared beside it.
Finish = Callable[[ModelKey], ShapePlanned]


class Runner(Protocol):
    def prepare(self, batch: Sequence[Work]) -> Future[Finish] | None:
        """None if the batch can run at once."""

    def run(self, batch: Sequence[Work], only: Work | None = None) -> bool:
        """All of a prepared batch, or `only` one part. Returns whether its outputs are known to be finite.
        Raises InputError if the model cannot take it."""


@dataclass(frozen=True)
class GpuRunner:
    """It must be run in a turn of its device."""

    cache: ShapeCache
    l2: L2Owner
    planner: Executor

    def prepare(self, batch: Sequence[Work]) -> Future[Finish] | None:
        shapes = self._shapes(batch)
        return None if self.cache.find(shapes) else self.planner.submit(self._plan, shapes)

    def run(self, batch: Sequence[Work], only: Work | None = None) -> bool:
        if not (program := self.cache.find(self._shapes(batch))):
            raise RuntimeError("the batch was not prepared")
        batch = [only] if only else batch
        rows = [work.rows for work in batch]
        self.l2.before(self.cache.planned.request.name, self.cache.model, program)
        program.run([work.inputs for work in batch], [work.outputs for work in batch], rows)
        finite = is_known_finite(
            program, sum(filter(None, rows)) or None, self.cache.shared.workspace.address
        )
        self.l2.after()
        return finite

    def _shapes(self, batch: Sequence[Work]) -> InputShapes:
        network, first = self.cache.planned.request.network, batch[0]
        shapes = tuple(first.inputs[spec.name].shape for spec in network.signature.inputs)
        return (
            network.padded(with_rows(shapes, sum(work.rows or 0 for work in batch))) if first.rows else shapes
        )

    def _plan(self, shapes: InputShapes) -> Finish:
        started = time.perf_counter()
        try:
            late = self.cache.plan(shapes)
        except OutOfMemoryError as error:
            raise InputError(f"the GPU has too little memory left for that size: {error}") from error
        except KernelError as error:
            raise RuntimeError(str(error)) from error  # unlike other errors of the device, it ends nothing
        program, seconds = late.loaded.program.description, time.perf_counter() - started
        return lambda key: ShapePlanned(
            key, program, self.cache.keep(late), seconds, self.cache.shared.footprint()
        )


@dataclass(frozen=True)
class CpuRunner:
    model: HostModel

    def prepare(self, batch: Sequence[Work]) -> None:
        """ONNX Runtime takes any shape as it comes."""

    def run(self, batch: Sequence[Work], only: Work | None = None) -> bool:
        batch = [only] if only else batch
        first = batch[0]
        feeds = (
            {name: np.concatenate([work.inputs[name] for work in batch]) for name in first.inputs}
            if batch[1:]
            else first.inputs
        )
        results = self.model.run(feeds, list(dict.fromkeys(name for work in batch for name in work.outputs)))
        start = 0
        for work in batch:
            rows = ... if work.rows is None else slice(start, start := start + work.rows)
            for name, array in work.outputs.items():
                if array is None:
                    work.outputs[name] = results[name][rows]
                else:
                    array[...] = results[name][rows]
        return False
