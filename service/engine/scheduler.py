"""A thread that batches and runs the requests for the models of one device.

It launches a second batch before it waits for the first, so the device is not idle while the host works.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from gpu.device.interface import Device
from gpu.errors import DeviceError, InputError
from gpu.runtime.executor import MAX_IN_FLIGHT, PendingBatch
from gpu.runtime.loaded_program import BatchItem
from service.engine.batcher import Batcher, BatchLimits, RequestSlice
from service.engine.requests import EngineRequest, became_non_finite, failed_to_decode
from service.engine.runners import CommitShape, Runner
from service.ipc import activity, counters
from service.ipc.counters import CounterRow
from service.ipc.engine_messages import EngineReport, GpuReadings
from service.ipc.memory import SharedMemory
from service.ipc.view import ModelKey
from service.ipc.wire import Infer, Reply
from service.protocol.errors import UndecodableError

log = logging.getLogger(__name__)


class Inbox(Protocol):
    """What an idle scheduler waits on."""

    def wait(self, seconds: float | None) -> None:
        """Blocks until woken, counting any `wake` since the last wait. It may return sooner, and may submit
        requests meanwhile."""

    def wake(self) -> None: ...


class ThreadInbox:
    """The inbox of a scheduler whose requests come from other threads."""

    def __init__(self) -> None:
        self._woken = threading.Event()

    def wait(self, seconds: float | None) -> None:
        self._woken.wait(seconds)
        self._woken.clear()

    def wake(self) -> None:
        self._woken.set()


@dataclass(frozen=True)
class ScheduledModel:
    """A model on a scheduler, with its runner and its counters."""

    key: ModelKey
    runner: Runner
    counts: CounterRow


@dataclass(frozen=True)
class _InFlightBatch:
    """A batch that is launched and not yet answered. `errors` has an entry for each slice."""

    model: ScheduledModel
    parts: Sequence[RequestSlice]
    batch: Sequence[BatchItem]
    errors: Sequence[Exception | None]
    pending_batch: PendingBatch | None
    started: float

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Ends the process on any exception, and the supervisor starts another. Many CUDA errors last as long as
    the process."""
    try:
        yield
    except Exception:
        log.exception("The engine failed")
        os._exit(1)


class Scheduler:
    """Forms, launches and completes the batches of one device, on a thread of its own. `records` has
    the cells of two activity records: for the batches in flight, and for those whose shape is being
    planned."""

    def __init__(
        self,
        gpu: Device | None,
        memory: SharedMemory,
        heartbeat: CounterRow,
        records: CounterRow,
        reply: Callable[[Sequence[Reply]], None],
        report: Callable[[EngineReport], None],
        inbox: Inbox,
    ) -> None:
        self._gpu, self._memory, self._heartbeat = gpu, memory, heartbeat
        self._reply, self._report = reply, report
        self._running, self._planning = records[: activity.RECORD_CELLS], records[activity.RECORD_CELLS :]
        self._running[0] = self._planning[0] = 0
        self._deferred: list[Sequence[RequestSlice]] = []
        self._models: dict[int, ScheduledModel] = {}
        self._requests: dict[int, EngineRequest] = {}
        self._batcher, self._inbox, self._lock = Batcher(), inbox, threading.Lock()
        self._answered = threading.Condition(self._lock)
        self._open = True
        # Batches whose shape was planned while others ran.
        self._prepared: deque[tuple[Sequence[RequestSlice], Future[CommitShape]]] = deque()
        self._in_flight: deque[_InFlightBatch] = deque()
        self._last_completion, self._readings = 0.0, GpuReadings(0, 0)
        self._thread = threading.Thread(target=self._serve, name="scheduler")
        self._thread.start()

    def add(self, model: ScheduledModel, limits: BatchLimits) -> None:
        with self._lock:
            self._models[model.key.serial] = model
            self._batcher.open(model.key.serial, limits)

    def remove(self, model: int) -> None:
        """Removes a model once its requests are answered. Only a worker that has died leaves any behind."""
        with self._answered:
            self._answered.wait_for(
                lambda: all(pending.request.model != model for pending in self._requests.values())
            )
            del self._models[model]
            self._batcher.close(model)

    def submit(self, request: Infer) -> bool:
        """Queues a request. Returns False if its model, or a region that it names, is gone."""
        try:
            pending = EngineRequest(request, self._memory)
            with self._lock:
                self._batcher.add(request, request.sent_at or time.perf_counter())
                self._requests[request.id] = pending
        except KeyError:
            return False
        if threading.get_ident() != self._thread.ident:
            self._inbox.wake()
        return True

    def cancel(self, request_id: int) -> None:
        with self._lock:
            cancelled = request_id in self._requests and self._batcher.cancel(request_id)
        if cancelled:
            self._send_replies([Reply(request_id, "cancelled")])

    def close(self) -> None:
        self._open = False
        self._inbox.wake()
        self._thread.join()

    def _serve(self) -> None:
        with exit_on_error():
            if self._gpu:
                self._gpu.make_current()
            while self._open or self._in_flight:
                self._step()

    def _step(self) -> None:
        """Launches one batch, or else completes one. It is a method of its own so that an idle scheduler has
        no locals that keep an unloaded model alive."""
        self._inbox.wait(0)
        parts, prepared = (self._take_ahead(), None) if self._in_flight else self._await_batch()
        self._heartbeat[0] = time.monotonic()
        if parts:
            if prepared:
                self._deferred.remove(parts)
                self._record_planning()
            self._record_running(parts)
            model = self._models[parts[0].request.model]
            batch = [self._requests[part.request.id].batch_item(part) for part in parts]
            if not prepared and (future := model.runner.prepare(batch)):
                self._defer(parts, future)
                self._record_running()
            else:
                with self._gpu.lock if self._gpu else nullcontext():
                    self._in_flight.append(self._launch(model, parts, batch, prepared))
        elif self._in_flight:
            self._complete(self._in_flight.popleft())

    def _record_running(self, launching: Sequence[RequestSlice] = ()) -> None:
        count, first = len(launching), launching
        for batch in self._in_flight:
            count, first = count + len(batch.parts), batch.parts
        activity.record(self._running, count, first[0].request.id if first else 0)

    def _record_planning(self) -> None:
        """Shapes are planned one at a time, so only the oldest deferred batch counts."""
        parts = self._deferred[0] if self._deferred else ()
        activity.record(self._planning, len(parts), parts[0].request.id if parts else 0)

    def _await_batch(self) -> tuple[Sequence[RequestSlice], Future[CommitShape] | None]:
        """Blocks until a batch is ready. One whose shape was just planned comes with that result."""
        while self._open:
            with self._lock:
                if self._prepared:
                    self._batcher.release(self._prepared[0][0][0].request)
                    return self._prepared.popleft()
                if parts := self._batcher.take(now := time.perf_counter()):
                    return parts, None
                deadline, self._heartbeat[0] = self._batcher.next_deadline(), 0
            self._inbox.wait(None if deadline is None else deadline - now)
        return (), None

    def _take_ahead(self) -> Sequence[RequestSlice]:
        """Takes a batch to launch behind the running one, if that pays. A small batch does better to wait and
        grow, and one that would block must not hold up an answer."""
        running = self._in_flight[-1]
        has_room = len(self._in_flight) < MAX_IN_FLIGHT and self._open and not self._prepared
        if not (has_room and running.model.runner.overlaps):
            return ()

        def is_worth_it(model: int, rows: int, is_full: bool) -> bool:
            return self._models[model].runner.overlaps and (is_full or rows >= running.rows)

        with self._lock:
            return self._batcher.take(time.perf_counter(), is_worth_it)

    def _defer(self, parts: Sequence[RequestSlice], future: Future[CommitShape]) -> None:
        """Holds a batch back until its shape is planned, while other shapes run."""

        def resume(_: object) -> None:
            self._prepared.append((parts, future))
            self._inbox.wake()

        with self._lock:
            self._batcher.hold(parts[0].request)
        self._deferred.append(parts)
        self._record_planning()
        future.add_done_callback(resume)

    def _launch(
        self,
        model: ScheduledModel,
        parts: Sequence[RequestSlice],
        batch: Sequence[BatchItem],
        prepared: Future[CommitShape] | None,
    ) -> _InFlightBatch:
        started, pending_batch = time.perf_counter(), None
        try:
            if prepared:
                self._report(prepared.result()(model.key))
            errors, pending_batch = _try_launch(model.runner, batch, bool(self._in_flight))
        except DeviceError:
            raise
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("%s failed on a batch", model.key)
            errors = [error] * len(batch)
        for index, (part, item) in enumerate(zip(parts, batch, strict=True)):
            if part.request.crop and failed_to_decode(item):
                errors[index] = UndecodableError()
            elif part.request.max_output_bytes and not errors[index]:
                errors[index] = self._requests[part.request.id].check_size(item)
            # The reply frees a request's memory, so its later slices must not run.
            if errors[index]:
                with self._lock:
                    self._batcher.discard(part.request.id)
        return _InFlightBatch(model, parts, batch, errors, pending_batch, started)

    def _complete(self, launched: _InFlightBatch) -> None:
        """Waits for a batch to finish, counts it, and sends its replies."""
        model = launched.model
        is_finite = bool(launched.pending_batch and launched.pending_batch.wait())
        now, replies, non_finite = time.perf_counter(), [], 0
        with self._lock:
            self._batcher.charge(model.key.serial, now - max(launched.started, self._last_completion))
        self._last_completion = now
        for part, item, error in zip(launched.parts, launched.batch, launched.errors, strict=True):
            pending = self._requests[part.request.id]
            non_finite += not (error or is_finite) and became_non_finite(item)
            pending.started = started = pending.started or launched.started
            if reply := pending.fail(model.key.name, error) if error else pending.complete(part, item):
                replies.append(reply._replace(seconds=(started - part.arrived, now - started)))
        _count(launched, now - launched.started, non_finite, on_gpu=bool(self._gpu))
        if (gpu := self._gpu) and (
            readings := GpuReadings(gpu.allocations, gpu.set_aside_bytes)
        ) != self._readings:
            self._readings = readings
            self._report(readings)
        self._record_running()
        self._send_replies(replies)

    def _send_replies(self, replies: Sequence[Reply]) -> None:
        with self._answered:
            for reply in replies:
                del self._requests[reply.id]
            self._answered.notify_all()
        self._reply(replies)


def _try_launch(
    runner: Runner, batch: Sequence[BatchItem], is_behind: bool
) -> tuple[list[Exception | None], PendingBatch | None]:
    """Launches a batch, and returns each item's error and the batch to wait for.

    A host node may refuse one caller's values, such as an index. The other callers are not to blame, so each
    item then runs alone, in the bucket that they had together.
    """
    try:
        return [None] * len(batch), runner.launch(batch, is_behind)
    except InputError as error:
        return [_run_alone(runner, batch, item) for item in batch] if batch[1:] else [error], None


def _run_alone(runner: Runner, batch: Sequence[BatchItem], item: BatchItem) -> InputError | None:
    """Runs one item of a batch to its end, and returns its error if it has one."""
    try:
        runner.launch(batch, only=item).wait()
    except InputError as error:
        return error
    return None


def _count(launched: _InFlightBatch, seconds: float, non_finite: int, on_gpu: bool) -> None:
    """Adds a finished batch to its model's counters."""
    counts = launched.model.counts
    counters.BATCH_SIZE.observe(counts, launched.rows)
    counters.COMPUTE_SECONDS.observe(counts, seconds)
    counts[counters.CALLER_SECONDS] += seconds * len(launched.parts)
    counts[counters.REPLAYS] += on_gpu
    for part in (part for part in launched.parts if part.start == 0):
        counters.QUEUE_SECONDS.observe(counts, launched.started - part.arrived)
    before = int(counts[counters.NON_FINITE])
    counts[counters.NON_FINITE] = total = before + non_finite
    # Warn the first time, and then each time that the count has doubled.
    if total.bit_length() > before.bit_length():
        advice = "If it runs in fp16, try --precision tf32."
        key = launched.model.key
        log.warning("%s has answered finite inputs with NaN or infinity %d times. %s", key, total, advice)
