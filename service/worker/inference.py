"""The life of one inference request in a worker: admission, the call to an engine, and its metrics."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import cache, partial

from gpu.errors import InputError
from gpu.graph.tensors import Array, Dims
from gpu.kernels.resample import JpegImage
from service.ipc import counters
from service.ipc.memory import SERVER_BLOCK
from service.ipc.pools import SMALL_BYTES, MemoryLease
from service.ipc.view import ServedModel
from service.ipc.wire import Infer, Reply
from service.protocol.errors import Outcome, RequestError, UndecodableError, unavailable
from service.protocol.requests import ParsedRequest
from service.tasks.ranking import classification
from service.worker import placement
from service.worker.dispatcher import timed_out
from service.worker.middleware import set_request_id
from service.worker.output_limits import OutputCost, checked_cost, classifies_rows, outputs_too_large
from service.worker.regions import RequestRegions
from service.worker.state import LONG_WORK_BYTES, WorkerState

log = logging.getLogger(__name__)

# Writing a response whose outputs cost this much takes about a millisecond.
_SLOW_JSON_BYTES, _SLOW_CLASSES = 400_000, 200
_NO_COST = OutputCost(0, 0, 0)
_SERVER_TIMING = b"read;dur=%.3f, prepare;dur=%.3f, queue;dur=%.3f, compute;dur=%.3f, total;dur=%.3f"


class InferenceRequest:
    """A context manager for one inference request, which counts it by its outcome. Results are valid as long
    as the `lease`. `cost` is the size of its outputs, once it has run."""

    def __init__(self, state: WorkerState, name: str, version: str | None, lease: MemoryLease) -> None:
        self._state, self._name, self._version, self._lease = state, name, version, lease
        self._started, self._is_admitted, self._is_alone = time.perf_counter(), False, False
        self.key, self.cost = state.view.find(name, version), _NO_COST
        self._read_seconds, self._run_seconds = 0.0, [0.0] * 3
        self.regions = RequestRegions(state) if state.settings.client_shared_memory else None

    def __enter__(self) -> "InferenceRequest":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state, seconds = self._state, time.perf_counter() - self._started
        counts = self._counter_row()
        if self._is_admitted:
            counts[counters.WAITING] -= 1
            state.dispatcher.uses[self.key.serial] -= 1
        elif self.key.slot not in (key.slot for key in state.view.versions.get(self._name, ())):
            return  # it was unloaded meanwhile, and the slot may be another model's
        counts[counters.OUTCOMES[_outcome(error)]] += 1
        counts[counters.LAST_REQUEST_TIME] = time.time()
        if error:
            counts[counters.FAILED_SECONDS] += seconds
        else:
            counters.REQUEST_SECONDS.observe(counts, seconds)
        if isinstance(error, RequestError) and error.status == 500:
            log.error("%s", error)

    @property
    def is_slow_to_write(self) -> bool:
        """Whether making the response would hold the event loop for too long."""
        return self.cost.json_bytes > _SLOW_JSON_BYTES or self.cost.classes > _SLOW_CLASSES

    def server_timing(self) -> bytes:
        """The value of the Server-Timing header. Of several runs, each phase has the longest."""
        phases = self._read_seconds, *self._run_seconds, time.perf_counter() - self._started
        return _SERVER_TIMING % tuple([1e3 * seconds for seconds in phases])

    def check(self) -> ServedModel:
        """Returns the model, or raises if the request cannot be queued. It is also called before the body is
        read, so that a refusal is quick."""
        state, max_queue = self._state, self._state.settings.max_queue
        model = state.view.model(self._name, self._version)
        if not (state.dispatcher.links or state.dispatcher.is_recovering):
            raise unavailable("the engine is restarting")
        others = state.shared_counters.waiting(model.key.slot) - self._is_admitted
        self._is_alone = not others
        if others >= max_queue:
            raise unavailable(f"{max_queue} requests are waiting already (--max-queue)")
        return model

    async def admit(self) -> ServedModel:
        """Takes a place in the queue, and binds the request to the current load of its model.

        Call it once the body is read, so that a slow upload holds neither that place nor a model that is to
        be unloaded.
        """
        await self._state.demand(self._name)
        self._read_seconds = time.perf_counter() - self._started
        self.key = self._state.view.find(self._name, self._version)
        # Counted before it is checked, so that two workers cannot both take the last place.
        self._counter_row()[counters.WAITING] += 1
        self._state.dispatcher.uses[self.key.serial] += 1
        self._is_admitted = True
        return self.check()

    def count(self, cell: int, count: int = 1) -> None:
        self._counter_row()[cell] += count

    def charge(self, nbytes: int) -> None:
        """Counts memory of the request's against the heap, until it ends. Raises a 503 if that is full."""
        self._state.pools.charge(nbytes, self._lease)

    @contextmanager
    def part(self) -> Iterator["InferenceRequest"]:
        """One of several runs of this request. Its results are valid only within the block."""
        part = copy(self)
        part._lease, part._is_alone = MemoryLease(), False
        # An engine may read the request's body for as long as it has the part.
        self._lease.retain()
        part._lease.releases.append(self._lease.release)
        try:
            yield part
        finally:
            part._lease.release()

    async def infer(
        self,
        model: ServedModel,
        parsed: ParsedRequest,
        has_json: bool = True,
        before_large: Callable[[int], Awaitable[None]] | None = None,
    ) -> dict[str, Array]:
        """Runs the request, and returns each output in the form asked for. Outputs that are over a limit are
        refused before the model runs, unless their shape depends on the data. Raises UndecodableError if the
        GPU cannot decode its image. A request with large outputs first awaits `before_large`, which is given
        their size."""
        set_request_id(parsed.id)
        for name in parsed.ignored_parameters:
            _log_ignored_once(name)
        state, settings = self._state, self._state.settings
        inputs = tuple(parsed.inputs[x.name].shape for x in model.interface.signature.inputs)
        rows = placement.common_rows(model, inputs, settings.max_request_rows) if model.mergeable else None
        shapes = planned = placement.planned_shapes(model, inputs, rows)
        if has_unplanned := not planned.keys() >= parsed.outputs.keys():
            shapes = {**await self._predicted_shapes(model, inputs), **planned}
        cost = checked_cost(model, parsed, shapes, settings, has_json)
        if before_large and cost.nbytes > LONG_WORK_BYTES:
            await before_large(cost.nbytes)
        if cost.nbytes > SMALL_BYTES and self.cost is _NO_COST:
            input_bytes = sum(x.nbytes for x in parsed.inputs.values() if not isinstance(x, JpegImage))
            await state.pools.for_outputs(cost.nbytes, input_bytes, self._lease)
        self.cost, number = cost, next(state.dispatcher.ids)
        request = await placement.place(number, model, parsed, rows, planned, state.pools, self._lease)
        if has_unplanned:
            buffers = (each.buffer.nbytes for each in parsed.outputs.values() if each.buffer is not None)
            request = request._replace(max_output_bytes=settings.max_output_size + sum(buffers))
        reply = await self._run(request, parsed.timeout_seconds)
        if reply.outputs:
            shapes = {**shapes, **{name: y.shape for name, y in reply.outputs.items()}}
            self.cost = checked_cost(model, parsed, shapes, settings, has_json)
            if (unforeseen := self.cost.nbytes - cost.nbytes) > SMALL_BYTES:
                state.pools.count_outputs(unforeseen, self._lease)
        results = await self._results(model, parsed, request, reply)
        if self.regions:
            self.regions.require_whole()
        return results

    async def _predicted_shapes(self, model: ServedModel, inputs: tuple[Dims, ...]) -> Mapping[str, Dims]:
        output_shapes = self._state.output_shapes
        if (shapes := output_shapes.known(model, inputs)) is not None:
            return shapes
        return await self._state.compute(lambda: output_shapes.infer(model, inputs))

    async def _run(self, request: Infer, timeout_seconds: float | None) -> Reply:
        """Returns an engine's reply, or raises the error that it stands for."""
        seconds_left = timeout_seconds and self._started + timeout_seconds - time.perf_counter()
        if seconds_left is not None and seconds_left <= 0:
            raise timed_out()
        prepared = time.perf_counter() - self._started - self._read_seconds
        reply = await self._state.dispatcher.run(request, self._lease, seconds_left, self._is_alone)
        # In place, since a request's parts share the list.
        self._run_seconds[:] = map(max, self._run_seconds, (prepared, *reply.seconds))
        match reply.outcome:
            case "invalid":
                raise InputError(reply.message)
            case "failed":
                raise RequestError(500, reply.message, "failed")
            case "unavailable":
                raise unavailable(reply.message, "failed")
            case "cancelled":
                raise timed_out()
            case "undecodable":
                raise UndecodableError
            case "too_large":
                raise outputs_too_large(reply.message, self._state.settings)
        return reply

    async def _results(
        self, model: ServedModel, parsed: ParsedRequest, request: Infer, reply: Reply
    ) -> dict[str, Array]:
        """Gives each output the shape, the place and the form that the client asked for."""
        results, reshapes = {}, model.interface.output_reshapes
        for name, options in parsed.outputs.items():
            tensor = request.outputs[name]
            if tensor and tensor.block != SERVER_BLOCK and options.buffer is not None:
                array = placement.output_view(name, options.buffer, tensor)
            else:
                array = self._state.pools.memory.view(tensor) if tensor else reply.outputs[name]
                if options.buffer is not None:
                    await placement.write_to(options.buffer, name, array)
            if parsed.as_configured and name in reshapes:
                array = array.reshape(reshapes[name].to_client(array.shape))
            if options.classes:
                by_row = bool(array.ndim) and classifies_rows(model, parsed)
                work = partial(classification, array, options.classes, by_row, model.description.labels[name])
                nbytes = self.cost.nbytes
                array = await self._state.compute(
                    work, self.is_slow_to_write or nbytes > SMALL_BYTES, nbytes > LONG_WORK_BYTES
                )
            results[name] = array
        return results

    def _counter_row(self) -> counters.CounterRow:
        return self._state.shared_counters.row(self.key.slot, self._state.worker)


@cache
def _log_ignored_once(parameter: str) -> None:
    log.warning("A request has the parameter %s, which is ignored, now and in later requests.", parameter)


def _outcome(error: BaseException | None) -> Outcome:
    match error:
        case None:
            return "ok"
        case RequestError():
            return error.outcome
        case InputError():
            return "invalid"
        case asyncio.CancelledError():
            return "cancelled"
    return "failed"
