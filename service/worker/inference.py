"""The life of one inference request in a worker: admission, the call to an engine, and its metrics."""

import asyncio
import logging
import time

from gpu.errors import InputError
from gpu.graph.tensors import Array
from service.ipc import counters
from service.ipc.memory import SERVER_BLOCK
from service.ipc.pools import MemoryLease
from service.ipc.view import ServedModel
from service.protocol.errors import Outcome, RequestError, UndecodableError, unavailable
from service.protocol.requests import ParsedRequest, Regions
from service.tasks.classify import classification
from service.worker import placement
from service.worker.dispatcher import timed_out
from service.worker.middleware import set_request_id
from service.worker.state import WorkerState

log = logging.getLogger(__name__)


class InferenceRequest:
    """A context manager for one inference request, which counts it by its outcome. Results are valid as long
    as the `lease`."""

    def __init__(self, state: WorkerState, name: str, version: str | None, lease: MemoryLease) -> None:
        self._state, self._name, self._version, self._lease = state, name, version, lease
        self._started, self._is_admitted, self._is_alone = time.perf_counter(), False, False
        self.key = state.view.find(name, version)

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
    def regions(self) -> Regions:
        """The clients' regions by name, or None if shared memory is off."""
        state, blocks = self._state, self._state.pools.memory.blocks
        if not state.settings.client_shared_memory:
            return None
        return {name: blocks[r.serial] for name, r in state.view.regions.items() if r.serial in blocks}

    def check(self) -> ServedModel:
        """Returns the model, or raises if the request cannot be queued. It is also called before the body is
        read, so that a refusal is quick."""
        state, max_queue = self._state, self._state.settings.max_queue
        model = state.view.model(self._name, self._version)
        if not state.dispatcher.links:
            raise unavailable("the engine is restarting")
        others = state.shared_counters.waiting(model.key.slot) - self._is_admitted
        self._is_alone = not others
        if others >= max_queue:
            raise unavailable(f"{max_queue} requests are waiting already (--max-queue)")
        return model

    def admit(self) -> ServedModel:
        """Takes a place in the queue, and binds the request to the current load of its model.

        Call it once the body is read, so that a slow upload holds neither that place nor a model that is to
        be unloaded.
        """
        self.key = self._state.view.find(self._name, self._version)
        # Counted before it is checked, so that two workers cannot both take the last place.
        self._counter_row()[counters.WAITING] += 1
        self._state.dispatcher.uses[self.key.serial] += 1
        self._is_admitted = True
        return self.check()

    def count(self, cell: int) -> None:
        self._counter_row()[cell] += 1

    async def infer(self, model: ServedModel, parsed: ParsedRequest) -> dict[str, Array]:
        """Runs the request, and returns each output in the form asked for. Raises UndecodableError if the GPU
        cannot decode its image."""
        set_request_id(parsed.id)
        dispatcher, memory = self._state.dispatcher, self._state.pools.memory
        request = await placement.place(next(dispatcher.ids), model, parsed, self._state.pools, self._lease)
        seconds_left = parsed.timeout_seconds and self._started + parsed.timeout_seconds - time.perf_counter()
        if seconds_left is not None and seconds_left <= 0:
            raise timed_out()
        reply = await dispatcher.run(request, self._lease, seconds_left, self._is_alone)
        match reply.outcome:
            case "invalid":
                raise InputError(reply.message)
            case "failed":
                raise RequestError(500, reply.message, "failed")
            case "cancelled":
                raise timed_out()
            case "undecodable":
                raise UndecodableError
        results = {}
        for name, options in parsed.outputs.items():
            tensor = request.outputs[name]
            if tensor and tensor.block != SERVER_BLOCK and options.buffer is not None:
                results[name] = placement.output_view(name, options.buffer, tensor)
                continue
            results[name] = array = memory.view(tensor) if tensor else reply.outputs[name]
            if options.buffer is not None:
                placement.write_to(options.buffer, name, array)
            elif options.classes:
                results[name] = classification(array, options.classes, model.mergeable, model.labels)
        return results

    def _counter_row(self) -> counters.CounterRow:
        return self._state.shared_counters.row(self.key.slot, self._state.worker)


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
