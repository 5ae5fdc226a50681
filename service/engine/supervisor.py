"""The HTTP process's handle on the engine: it starts it, sends it requests, and replaces it if it dies."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from gpu.errors import InputError, ModelError, UserError
from gpu.graph.tensors import Array
from service.engine.catalog import Catalog
from service.engine.connection import Connection, connect
from service.engine.launcher import EngineProcess
from service.engine.messages import (
    BatchRan,
    Cancel,
    Changed,
    Infer,
    Load,
    LoadFailed,
    ModelInfo,
    ModelKey,
    Reply,
    ShapePlanned,
    Start,
    Unload,
)
from service.engine.planned import Snapshot, known_outputs
from service.engine.shared_memory import Allocator, SharedMemory, SharedTensor, aligned
from service.errors import RequestError, unavailable
from service.settings import Settings
from service.tensors import to_bytes
from service.units import format_size

log = logging.getLogger(__name__)

# The pause before each restart. The count starts over once an engine has stayed up for a while.
_BACKOFF_SECONDS = (0, 1, 2, 4, 8)
_STABLE_SECONDS = 60


class Observer(Protocol):
    def changed(self, snapshot: Snapshot) -> None: ...
    def ran(self, batch: BatchRan) -> None: ...
    def planned(self, shape: ShapePlanned) -> None: ...
    def restarted(self) -> None: ...


@dataclass(frozen=True)
class _Pending:
    request: Infer
    offset: int
    nbytes: int
    result: asyncio.Future[dict[str, Array]]


class Engine:
    def __init__(
        self, first: EngineProcess, settings: Settings, catalog: Catalog, observer: Observer
    ) -> None:
        self._settings, self.catalog, self._observer = settings, catalog, observer
        self._process = first
        self._memory = SharedMemory(first.memory_descriptor)
        self._allocator = Allocator(self._memory.bytes.nbytes)
        self._connection: Connection | None = None
        self._pending: dict[int, _Pending] = {}
        self._ids = itertools.count()
        self._change: asyncio.Future[None] | None = None
        self._has_loaded = False
        self.snapshot = Snapshot()

    @property
    def ready(self) -> bool:
        return self._connection is not None

    def info(self, model: ModelKey) -> ModelInfo:
        if not (info := self.snapshot.models.get(model)):
            raise unavailable("the model is loading")
        return info

    async def supervise(self, on_first_load: Callable[[Snapshot], None]) -> None:
        """Runs until it is cancelled. Raises UserError if the first load fails, or too many later ones."""
        failures = 0
        while True:
            started = time.monotonic()
            cause = await self._run_one(on_first_load)
            if not self._has_loaded:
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

    async def infer(
        self, model: ModelKey, inputs: Mapping[str, Array], wanted: Sequence[str]
    ) -> dict[str, Array]:
        """The inputs must fit the model's signature. Cancelling drops the request unless it has started."""
        info = self.info(model)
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
        offset = await self._allocator.take(nbytes, model)
        if self._connection is None or model not in self.snapshot.models:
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
        self.catalog.acquire(model)
        self._connection.send(request)
        try:
            return await pending.result
        finally:
            if request.id in self._pending and self._connection:
                self._connection.send(Cancel(request.id))

    async def change(self, order: Load | Unload) -> None:
        """One at a time. Raises ModelError if it fails, and then nothing has changed."""
        if self._connection is None:
            raise unavailable("the engine is loading its models")
        self._change = asyncio.Future()
        self._connection.send(order)
        await asyncio.shield(self._change)

    async def _run_one(self, on_first_load: Callable[[Snapshot], None]) -> str:
        """Returns why the engine ended."""
        try:
            async with connect(self._process) as connection:
                # A repository's file may have been replaced by a broken one since it was loaded.
                skip_broken = self._has_loaded and self._settings.model_control
                connection.send(Start(self._settings, self.catalog.sources, skip_broken))
                loaded = await connection.receive()
                if not isinstance(loaded, Changed):
                    return (
                        loaded.message
                        if isinstance(loaded, LoadFailed)
                        else "the engine ended while it was loading"
                    )
                before = self.snapshot.models
                if any(
                    before.get(key, info).plan.device != info.plan.device
                    for key, info in loaded.added.items()
                ):
                    return "a model could not be loaded on the device that it had"
                self.catalog.replace(self.catalog.sources.keys() - loaded.added.keys(), {})
                self._connection, connection.loaded = connection, True
                self._update(Snapshot().after(loaded))
                if not self._has_loaded:
                    self._has_loaded = True
                    on_first_load(self.snapshot)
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
            self._finish_change(unavailable("the engine ended during the change", "failed"))

    async def _read_replies(self, connection: Connection) -> None:
        while message := await connection.receive():
            if isinstance(message, BatchRan):
                self._observer.ran(message)
                self._follow_set_aside(message)
                for reply in message.replies:
                    self._deliver(reply)
            elif isinstance(message, Reply):
                self._deliver(message)
            elif isinstance(message, ShapePlanned):
                self._update(self.snapshot.with_shape(message))
                self._observer.planned(message)
            elif isinstance(message, Changed):
                self._update(self.snapshot.after(message))
                self._finish_change(None)
            elif isinstance(message, LoadFailed):
                self._finish_change(ModelError(message.message))

    def _update(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._observer.changed(snapshot)

    def _follow_set_aside(self, batch: BatchRan) -> None:
        gpu, device = self.snapshot.gpu, self.snapshot.models[batch.model].plan.device
        if gpu and gpu.name == device and gpu.l2.set_aside_bytes != batch.set_aside_bytes:
            l2 = replace(gpu.l2, set_aside_bytes=batch.set_aside_bytes)
            self._update(self.snapshot.with_gpu(replace(gpu, l2=l2)))

    def _finish_change(self, error: Exception | None) -> None:
        if self._change and error:
            self._change.set_exception(error)
        elif self._change:
            self._change.set_result(None)
        self._change = None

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
        self.catalog.release(pending.request.model)
        return pending


def _common_rows(inputs: Mapping[str, Array]) -> int:
    rows = {name: len(array) for name, array in inputs.items()}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        raise InputError(f"every input needs the same number of rows, and at least one; they have {rows}")
    return next(iter(rows.values()))
