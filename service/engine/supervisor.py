"""The HTTP process's handle on the engine: it starts it, sends it requests, and replaces it if it dies."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpu.errors import InputError, UserError
from gpu.graph.tensors import Array
from service.engine.connection import Connection, connect
from service.engine.launcher import EngineProcess
from service.engine.messages import (
    BatchRan,
    Cancel,
    Infer,
    LoadFailed,
    ModelInfo,
    Ready,
    Reply,
    ShapePlanned,
    Start,
)
from service.engine.planned import known_outputs, with_shape
from service.engine.shared_memory import Allocator, SharedMemory, SharedTensor, aligned
from service.errors import RequestError, unavailable
from service.tensors import to_bytes
from service.units import format_size

log = logging.getLogger(__name__)

# The pause before each restart. The count starts over once an engine has stayed up for a while.
_BACKOFF_SECONDS = (0, 1, 2, 4, 8)
_STABLE_SECONDS = 60


class Observer(Protocol):
    def loaded(self, ready: Ready) -> None: ...
    def ran(self, batch: BatchRan) -> None: ...
    def planned(self, shape: ShapePlanned, models: Mapping[str, ModelInfo]) -> None: ...
    def restarted(self) -> None: ...


@dataclass(frozen=True)
class _Pending:
    request: Infer
    offset: int
    nbytes: int
    result: asyncio.Future[dict[str, Array]]


class Engine:
    def __init__(self, first: EngineProcess, start: Start, observer: Observer) -> None:
        self._start, self._observer = start, observer
        self._process = first
        self._memory = SharedMemory(first.memory_descriptor)
        self._allocator = Allocator(self._memory.bytes.nbytes)
        self._connection: Connection | None = None
        self._pending: dict[int, _Pending] = {}
        self._ids = itertools.count()
        self.models: Mapping[str, ModelInfo] = {}

    @property
    def ready(self) -> bool:
        return self._connection is not None

    async def supervise(self, on_first_load: Callable[[Ready], None]) -> None:
        """Runs until it is cancelled. Raises UserError if the first load fails, or too many later ones."""
        failures = 0
        while True:
            started = time.monotonic()
            cause = await self._run_one(on_first_load)
            if not self.models:
                raise UserError(cause)
            if time.monotonic() - started > _STABLE_SECONDS and cause == "it ended":
                failures = 0
            if failures == len(_BACKOFF_SECONDS):
                raise UserError(f"the engine failed {failures + 1} times in a row; the last time, {cause}")
            log.error("Restarting the engine, since %s.", cause)
            await asyncio.sleep(_BACKOFF_SECONDS[failures])
            self._process = EngineProcess(self._process.memory_descriptor)
            self._observer.restarted()
            failures += 1

    async def infer(self, model: str, inputs: Mapping[str, Array], wanted: Sequence[str]) -> dict[str, Array]:
        """The inputs must fit the model's signature. Cancelling drops the request unless it has started."""
        info = self.models[model]
        rows = _common_rows(inputs) if info.mergeable else None
        data = {name: to_bytes(array) for name, array in inputs.items()}
        layout = [(array.dtype.name, array.shape, len(data[name])) for name, array in inputs.items()]
        shapes = known_outputs(info, inputs, rows)
        sized = [spec for spec in info.signature.outputs if spec.name in wanted and spec.name in shapes]
        for spec in sized:
            shape = shapes[spec.name]
            layout.append((spec.dtype, shape, math.prod(shape) * np.dtype(spec.dtype).itemsize))
        *starts, nbytes = itertools.accumulate((aligned(size) for _, _, size in layout), initial=0)
        if nbytes > self._allocator.capacity_bytes:
            room = format_size(self._allocator.capacity_bytes)
            raise RequestError(
                413, f"the inputs and outputs take {format_size(nbytes)}, over {room}; send fewer rows"
            )
        offset = await self._allocator.take(nbytes)
        if self._connection is None:
            self._allocator.give_back(offset, nbytes)
            raise unavailable("the engine is restarting")
        tensors = (
            SharedTensor(dtype, shape, offset + at, size)
            for (dtype, shape, size), at in zip(layout, starts, strict=True)
        )
        shared = {name: next(tensors) for name in inputs}
        outputs: dict[str, SharedTensor | None] = dict.fromkeys(wanted) | {
            spec.name: next(tensors) for spec in sized
        }
        for name, tensor in shared.items():
            self._memory.raw(tensor)[:] = data[name]
        request = Infer(next(self._ids), model, rows, shared, outputs)
        pending = self._pending[request.id] = _Pending(request, offset, nbytes, asyncio.Future())
        self._connection.send(request)
        try:
            return await pending.result
        finally:
            if request.id in self._pending and self._connection:
                self._connection.send(Cancel(request.id))

    async def _run_one(self, on_first_load: Callable[[Ready], None]) -> str:
        """Returns why the engine ended."""
        try:
            async with connect(self._process) as connection:
                connection.send(self._start)
                ready = await connection.receive()
                if not isinstance(ready, Ready):
                    return (
                        ready.message
                        if isinstance(ready, LoadFailed)
                        else "the engine ended while it was loading"
                    )
                if any(
                    model.plan.device != ready.models[name].plan.device for name, model in self.models.items()
                ):
                    return "a model could not be loaded on the device that it had"
                first, self.models = not self.models, ready.models
                self._connection, connection.loaded = connection, True
                self._observer.loaded(ready)
                if first:
                    on_first_load(ready)
                try:
                    await self._read_replies(connection)
                finally:
                    self._connection = None
                return "it ended"
        finally:
            # Only now is it certain that nothing writes to these requests' memory.
            for request_id in list(self._pending):
                if not (result := self._release(request_id).result).done():
                    result.set_exception(unavailable("the engine ended before it answered", "failed"))

    async def _read_replies(self, connection: Connection) -> None:
        while message := await connection.receive():
            if isinstance(message, BatchRan):
                self._observer.ran(message)
                for reply in message.replies:
                    self._deliver(reply)
            elif isinstance(message, Reply):
                self._deliver(message)
            elif isinstance(message, ShapePlanned):
                self.models = with_shape(self.models, message)
                self._observer.planned(message, self.models)

    def _deliver(self, reply: Reply) -> None:
        pending = self._release(reply.id)
        if pending.result.done():
            return
        if reply.outcome == "ok":
            shared = pending.request.outputs.items()
            copies = {name: self._memory.view(tensor).copy() for name, tensor in shared if tensor}
            pending.result.set_result(copies | dict(reply.outputs))
        elif reply.outcome == "invalid":
            pending.result.set_exception(InputError(reply.message))
        else:
            pending.result.set_exception(RequestError(500, reply.message, "failed"))

    def _release(self, request_id: int) -> _Pending:
        """The memory stays intact until the event loop runs something else."""
        pending = self._pending.pop(request_id)
        self._allocator.give_back(pending.offset, pending.nbytes)
        return pending


def _common_rows(inputs: Mapping[str, Array]) -> int:
    rows = {name: len(array) for name, array in inputs.items()}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        raise InputError(f"every input needs the same number of rows, and at least one; they have {rows}")
    return next(iter(rows.values()))
