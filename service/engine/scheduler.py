"""A thread that batches and runs the requests for the models of one device.

It launches a second batch before it waits for the first, so the device is not idle while the host works.
With several streams, or with paged weights, it polls its batches, and launches others meanwhile.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from gpu.device.interface import Device
from gpu.errors import DeviceError, InputError
from gpu.runtime.loaded_program import BatchItem
from gpu.runtime.paging import WeightPager
from service.engine.batcher import Batcher, BatchLimits, RequestSlice
from service.engine.batches import InFlightBatch, ScheduledModel, count_batch, try_launch
from service.engine.inbox import Inbox
from service.engine.requests import EngineRequest, count_non_finite, failed_to_decode
from service.engine.residency import WeightHolds, counting
from service.engine.runners import CommitShape
from service.engine.streams import BatchTraits, StreamChooser
from service.ipc import activity
from service.ipc.counters import CounterRow
from service.ipc.engine_messages import EngineReport, GpuReadings
from service.ipc.memory import SharedMemory
from service.ipc.wire import Infer, Reply
from service.protocol.errors import UndecodableError

log = logging.getLogger(__name__)

# A batch that takes longer than this is one that other models should not wait for, and is polled at leisure.
_LONG_BATCH_SECONDS, _POLL_SECONDS = 0.002, 0.0001


@dataclass(frozen=True)
class DeviceSchedule:
    """How a device's batches are scheduled. A large later shape is dropped after `idle_shape_seconds`."""

    streams: int = 1
    pager: WeightPager | None = None
    idle_shape_seconds: float = math.inf


class _NextBatch(NamedTuple):
    """A batch that is to be launched. `prepared` is the result of planning its shape, if that was needed."""

    parts: Sequence[RequestSlice]
    stream: int
    traits: BatchTraits
    prepared: Future[CommitShape] | None = None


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
        schedule: DeviceSchedule,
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
        self._in_flight: list[InFlightBatch] = []
        self._launching: Sequence[RequestSlice] = ()
        self._schedule, self._readings = schedule, GpuReadings(0, 0)
        self._last_completion = [0.0] * schedule.streams
        self._quick_models: set[int] = set()
        self._holds = schedule.pager and WeightHolds(
            schedule.pager, lambda model: self._models[model].runner.paged_weights, inbox.wake
        )
        # When the later shapes are next looked over, on the monotonic clock.
        self._release_at = math.inf
        self._thread = threading.Thread(target=self._serve, name="scheduler")
        self._thread.start()

    def add(self, model: ScheduledModel, limits: BatchLimits) -> None:
        with self._lock:
            self._models[model.key.serial] = model
            self._batcher.open(model.key.serial, limits)
        if weights := model.runner.paged_weights:
            weights.pager.observe(weights, counting(model.counts))

    def remove(self, model: int) -> None:
        """Removes a model once its requests are answered. Only a worker that has died leaves any behind."""
        with self._answered:
            self._answered.wait_for(
                lambda: all(pending.request.model != model for pending in self._requests.values())
            )
            del self._models[model]
            self._batcher.close(model)
            self._quick_models.discard(model)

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
            if self._holds:
                self._inbox.wake()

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
        """Launches one batch, or else completes one, or else waits. It is a method of its own so that an idle
        scheduler has no locals that keep an unloaded model alive."""
        self._inbox.wait(0)
        if (now := time.monotonic()) >= self._release_at:
            self._release_shapes(now)
        if taken := self._take():
            self._heartbeat[0] = self._heartbeat[0] if self._in_flight else now
            self._start(taken)
        elif not self._in_flight:
            self._await_work()
        elif launched := self._next_finished():
            self._complete(launched)

    def _take(self) -> _NextBatch | None:
        """The next batch that a stream has room for. One whose shape was just planned goes first."""
        if self._batcher.is_empty and not self._prepared and not self._holds:
            return None
        queues: list[list[BatchTraits]] = [[] for _ in range(self._schedule.streams)]
        for launched in self._in_flight:
            queues[launched.stream].append(launched.traits)
        chooser, prepared = StreamChooser(queues), tuple(self._prepared)

        def accepts(first: Infer, rows: int, is_full: bool) -> bool:
            runner, model = self._models[first.model].runner, first.model
            is_long = len(self._models) > 1 and model not in self._quick_models
            streams = runner.streams_for(first)
            return chooser.accepts(
                BatchTraits(model, rows, is_full, streams, runner.overlaps, first.isolated, is_long)
            )

        with self._lock:
            if self._holds:
                waiting = [*self._batcher.oldest(), *(parts[0] for parts, _ in prepared)]
                self._batcher.paused = self._holds.update(waiting, [b.traits.model for b in self._in_flight])
            for parts, future in prepared if self._open else ():
                first, rows = parts[0].request, sum(part.rows for part in parts)
                traits = BatchTraits(first.model, rows, overlaps=False, isolated=first.isolated)
                if first.model not in self._batcher.paused and chooser.accepts(traits):
                    self._prepared.remove((parts, future))
                    self._batcher.release(first)
                    return _NextBatch(parts, 0, traits, future)
            parts = self._batcher.take(time.perf_counter(), accepts) if self._open else ()
        return _NextBatch(parts, chooser.stream, chooser.batch) if parts else None

    def _start(self, taken: _NextBatch) -> None:
        parts = taken.parts
        if taken.prepared:
            self._deferred.remove(parts)
            self._record_planning()
        self._launching = parts
        self._record_running()
        model = self._models[parts[0].request.model]
        batch = [self._requests[part.request.id].batch_item(part) for part in parts]
        if not taken.prepared and (future := model.runner.prepare(batch)):
            self._defer(parts, future)
        else:
            with self._gpu.lock if self._gpu else nullcontext():
                self._in_flight.append(self._launch(model, taken, batch))
        self._launching = ()
        self._record_running()

    def _during_launch(self) -> None:
        """Reads requests and completes a finished batch, while a launch waits for the JPEG decoder."""
        with exit_on_error():
            self._inbox.wait(0)
            if launched := self._first_finished():
                self._complete(launched)

    def _await_work(self) -> None:
        with self._lock:
            deadline, self._heartbeat[0] = self._batcher.next_deadline(), 0
        seconds = min((deadline or math.inf) - time.perf_counter(), self._release_at - time.monotonic())
        if self._open:
            self._inbox.wait(None if seconds == math.inf else max(0, seconds))

    def _next_finished(self) -> InFlightBatch | None:
        """The batch to complete next. If nothing else could start meanwhile, it need not have finished."""
        if self._schedule.streams == 1 and not self._holds:
            return self._in_flight[0]
        launched = self._first_finished()
        if not launched and time.perf_counter() > self._in_flight[-1].started + _LONG_BATCH_SECONDS:
            self._inbox.wait(_POLL_SECONDS)
        return launched

    def _first_finished(self) -> InFlightBatch | None:
        """A request's slices complete in their order, whichever streams they are on."""
        batches = self._in_flight
        for index, launched in enumerate(batches):
            is_next = not any(
                b.stream == launched.stream or launched.shares_request(b) for b in batches[:index]
            )
            if is_next and (not launched.pending_batch or launched.pending_batch.finished.query()):
                return launched
        return None

    def _release_shapes(self, now: float) -> None:
        seconds, self._release_at = self._schedule.idle_shape_seconds, math.inf
        # The device's lock comes first, as in a launch. The other keeps models from being unloaded.
        with self._gpu.lock if self._gpu else nullcontext(), self._lock:
            for model in self._models.values():
                report, used_at = model.runner.release_shapes(model.key, now - seconds)
                self._release_at = min(self._release_at, used_at + seconds)
                if report:
                    self._report(report)

    def _record_running(self) -> None:
        count, first = len(self._launching), self._launching
        for batch in self._in_flight:
            count, first = count + len(batch.parts), batch.parts
        activity.record(self._running, count, first[0].request.id if first else 0)

    def _record_planning(self) -> None:
        """Shapes are planned one at a time, so only the oldest deferred batch counts."""
        parts = self._deferred[0] if self._deferred else ()
        activity.record(self._planning, len(parts), parts[0].request.id if parts else 0)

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

    def _launch(self, model: ScheduledModel, taken: _NextBatch, batch: Sequence[BatchItem]) -> InFlightBatch:
        parts, stream, traits, prepared = taken
        started, pending_batch = time.perf_counter(), None
        try:
            if prepared:
                self._report(prepared.result()(model.key))
                self._release_at = min(self._release_at, time.monotonic() + self._schedule.idle_shape_seconds)
            if self._holds:
                self._holds.require(model.key.serial)
            is_behind = any(launched.stream == stream for launched in self._in_flight)
            errors, pending_batch = try_launch(model.runner, batch, stream, is_behind, self._during_launch)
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
        return InFlightBatch(model, parts, batch, errors, pending_batch, started, stream, traits)

    def _complete(self, launched: InFlightBatch) -> None:
        """Waits for a batch to finish, counts it, and sends its replies."""
        model = launched.model
        is_finite = bool(launched.pending_batch and launched.pending_batch.wait())
        now, replies, succeeded = time.perf_counter(), [], []
        # While other streams go on, the heartbeat must stop for one that is stuck.
        if launched is self._in_flight[0]:
            self._heartbeat[0] = time.monotonic()
        self._in_flight.remove(launched)
        seconds = now - max(launched.started, self._last_completion[launched.stream])
        self._last_completion[launched.stream] = now
        with self._lock:
            self._batcher.charge(serial := model.key.serial, seconds)
            (self._quick_models.add if seconds < _LONG_BATCH_SECONDS else self._quick_models.discard)(serial)
        for part, item, error in zip(launched.parts, launched.batch, launched.errors, strict=True):
            pending = self._requests[part.request.id]
            pending.started = started = pending.started or launched.started
            times = started - part.arrived, now - started
            if error:
                replies.append(pending.fail(model.key.name, error)._replace(seconds=times))
                continue
            succeeded.append(item)
            if reply := pending.complete(part, item, times):
                replies.append(reply)
        non_finite = 0 if is_finite else count_non_finite(succeeded)
        count_batch(launched, now - launched.started, non_finite, on_gpu=bool(self._gpu))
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
