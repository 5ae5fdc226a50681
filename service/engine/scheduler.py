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

from gpu.errors import DeviceError, InputError
from gpu.runtime.conveyor import MOST_IN_FLIGHT, Flight
from gpu.runtime.device import Device
from gpu.runtime.loaded import Work
from service.engine.batcher import Batcher, Limits, Piece
from service.engine.requests import Job, is_undecoded, lost_finiteness
from service.engine.runners import Finish, Runner
from service.ipc import counters
from service.ipc.counters import Account
from service.ipc.engine_messages import Readings, Report
from service.ipc.memory import SharedMemory
from service.ipc.view import ModelKey
from service.ipc.wire import Infer, Reply
from service.protocol.errors import UndecodableError

log = logging.getLogger(__name__)


class Inbox(Protocol):
    def wait(self, seconds: float | None) -> None:
        """Until a `wake` since the last wait, or sooner. It may submit requests meanwhile."""

    def wake(self) -> None: ...


class Bell:
    """The inbox of a lane whose requests come from other threads."""

    def __init__(self) -> None:
        self._rung = threading.Event()

    def wait(self, seconds: float | None) -> None:
        self._rung.wait(seconds)
        self._rung.clear()

    def wake(self) -> None:
        self._rung.set()


@dataclass(frozen=True)
class Tenant:
    key: ModelKey
    runner: Runner
    account: Account


@dataclass(frozen=True)
class _Launched:
    tenant: Tenant
    pieces: Sequence[Piece]
    batch: Sequence[Work]
    refusals: Sequence[Exception | None]
    flight: Flight | None
    started: float

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


@contextmanager
def ending_the_process() -> Iterator[None]:
    """Many CUDA errors last as long as the process. The supervisor starts another."""
    try:
        yield
    except Exception:
        log.exception("The engine failed")
        os._exit(1)


class Lane:
    def __init__(
        self,
        gpu: Device | None,
        memory: SharedMemory,
        pulse: Account,
        reply: Callable[[Sequence[Reply]], None],
        report: Callable[[Report], None],
        inbox: Inbox,
    ) -> None:
        self._gpu, self._memory, self._pulse, self._reply, self._report = gpu, memory, pulse, reply, report
        self._tenants: dict[int, Tenant] = {}
        self._jobs: dict[int, Job] = {}
        self._batcher, self._inbox, self._lock = Batcher(), inbox, threading.Lock()
        self._answered = threading.Condition(self._lock)
        self._open = True
        # Batches whose shape was planned while others ran.
        self._prepared: deque[tuple[Sequence[Piece], Future[Finish]]] = deque()
        self._launched: deque[_Launched] = deque()
        self._last_landing, self._readings = 0.0, Readings(0, 0)
        self._thread = threading.Thread(target=self._serve, name="lane")
        self._thread.start()

    def add(self, tenant: Tenant, limits: Limits) -> None:
        with self._lock:
            self._tenants[tenant.key.serial] = tenant
            self._batcher.open(tenant.key.serial, limits)

    def remove(self, model: int) -> None:
        """Waits for its requests, which only a worker that has died leaves behind."""
        with self._answered:
            self._answered.wait_for(lambda: all(job.request.model != model for job in self._jobs.values()))
            del self._tenants[model]
            self._batcher.close(model)

    def submit(self, request: Infer) -> bool:
        """False if its model, or a region that it names, is gone."""
        try:
            job = Job(request, self._memory)
            with self._lock:
                self._batcher.add(request, request.sent_at or time.perf_counter())
                self._jobs[request.id] = job
        except KeyError:
            return False
        if threading.get_ident() != self._thread.ident:
            self._inbox.wake()
        return True

    def cancel(self, request_id: int) -> None:
        with self._lock:
            cancelled = request_id in self._jobs and self._batcher.cancel(request_id)
        if cancelled:
            self._finish([Reply(request_id, "cancelled")])

    def close(self) -> None:
        self._open = False
        self._inbox.wake()
        self._thread.join()

    def _serve(self) -> None:
        with ending_the_process():
            if self._gpu:
                self._gpu.make_current()
            while self._open or self._launched:
                self._step()

    def _step(self) -> None:
        """Apart from the loop, so that an idle lane keeps nothing of an unloaded model alive."""
        self._inbox.wait(0)
        pieces, prepared = (self._take_ahead(), None) if self._launched else self._await_batch()
        self._pulse[0] = time.monotonic()
        if pieces:
            tenant = self._tenants[pieces[0].request.model]
            batch = [self._jobs[piece.request.id].work(piece) for piece in pieces]
            if not prepared and (future := tenant.runner.prepare(batch)):
                self._set_aside(pieces, future)
            else:
                with self._gpu.turn if self._gpu else nullcontext():
                    self._launched.append(self._launch(tenant, pieces, batch, prepared))
        elif self._launched:
            self._land(self._launched.popleft())

    def _await_batch(self) -> tuple[Sequence[Piece], Future[Finish] | None]:
        while self._open:
            with self._lock:
                if self._prepared:
                    self._batcher.release(self._prepared[0][0][0].request)
                    return self._prepared.popleft()
                if pieces := self._batcher.take(now := time.perf_counter()):
                    return pieces, None
                deadline, self._pulse[0] = self._batcher.next_deadline(), 0
            self._inbox.wait(None if deadline is None else deadline - now)
        return (), None

    def _take_ahead(self) -> Sequence[Piece]:
        """A small batch does better to wait and grow, and one that would block must not hold up an answer."""
        running = self._launched[-1]
        has_room = len(self._launched) < MOST_IN_FLIGHT and self._open and not self._prepared
        if not (has_room and running.tenant.runner.overlaps):
            return ()

        def is_worth_it(model: int, rows: int, is_full: bool) -> bool:
            return self._tenants[model].runner.overlaps and (is_full or rows >= running.rows)

        with self._lock:
            return self._batcher.take(time.perf_counter(), is_worth_it)

    def _set_aside(self, pieces: Sequence[Piece], future: Future[Finish]) -> None:
        def resume(_: object) -> None:
            self._prepared.append((pieces, future))
            self._inbox.wake()

        with self._lock:
            self._batcher.hold(pieces[0].request)
        future.add_done_callback(resume)

    def _launch(
        self, tenant: Tenant, pieces: Sequence[Piece], batch: Sequence[Work], prepared: Future[Finish] | None
    ) -> _Launched:
        started, flight = time.perf_counter(), None
        try:
            if prepared:
                self._report(prepared.result()(tenant.key))
            refusals, flight = _attempt(tenant.runner, batch, bool(self._launched))
        except DeviceError:
            raise
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("%s failed on a batch", tenant.key)
            refusals = [error] * len(batch)
        for index, (piece, work) in enumerate(zip(pieces, batch, strict=True)):
            if piece.request.cut and is_undecoded(work):
                refusals[index] = UndecodableError()
            # The reply frees a request's memory, so its later pieces must not run.
            if refusals[index]:
                with self._lock:
                    self._batcher.discard(piece.request.id)
        return _Launched(tenant, pieces, batch, refusals, flight, started)

    def _land(self, launched: _Launched) -> None:
        tenant, is_finite = launched.tenant, bool(launched.flight and launched.flight.land())
        now, replies, non_finite = time.perf_counter(), [], 0
        with self._lock:
            self._batcher.charge(tenant.key.serial, now - max(launched.started, self._last_landing))
        self._last_landing = now
        for piece, work, refusal in zip(launched.pieces, launched.batch, launched.refusals, strict=True):
            job = self._jobs[piece.request.id]
            non_finite += not (refusal or is_finite) and lost_finiteness(work)
            if reply := job.refuse(tenant.key.name, refusal) if refusal else job.answer(piece, work):
                replies.append(reply)
        _count(launched, now - launched.started, non_finite, on_gpu=bool(self._gpu))
        if (gpu := self._gpu) and (
            readings := Readings(gpu.allocations, gpu.set_aside_bytes)
        ) != self._readings:
            self._readings = readings
            self._report(readings)
        self._finish(replies)

    def _finish(self, replies: Sequence[Reply]) -> None:
        with self._answered:
            for reply in replies:
                del self._jobs[reply.id]
            self._answered.notify_all()
        self._reply(replies)


def _attempt(
    runner: Runner, batch: Sequence[Work], is_behind: bool
) -> tuple[list[Exception | None], Flight | None]:
    """Each part's refusal, and what is left to wait for.

    A host node may refuse one caller's values, such as an index. The others are not to blame, so each then
    runs alone, in the bucket that they had together.
    """
    try:
        return [None] * len(batch), runner.launch(batch, is_behind)
    except InputError as error:
        return [_refusal(runner, batch, work) for work in batch] if batch[1:] else [error], None


def _refusal(runner: Runner, batch: Sequence[Work], work: Work) -> InputError | None:
    try:
        runner.launch(batch, only=work).land()
    except InputError as error:
        return error
    return None


def _count(launched: _Launched, seconds: float, non_finite: int, on_gpu: bool) -> None:
    account = launched.tenant.account
    counters.BATCH_SIZE.observe(account, launched.rows)
    counters.COMPUTE_SECONDS.observe(account, seconds)
    account[counters.CALLER_SECONDS] += seconds * len(launched.pieces)
    account[counters.REPLAYS] += on_gpu
    for piece in (piece for piece in launched.pieces if piece.start == 0):
        counters.QUEUE_SECONDS.observe(account, launched.started - piece.arrived)
    before = int(account[counters.NON_FINITE])
    account[counters.NON_FINITE] = total = before + non_finite
    # At the first, and then each time that the count has doubled.
    if total.bit_length() > before.bit_length():
        advice = "If it runs in fp16, try --precision tf32."
        key = launched.tenant.key
        log.warning("%s has answered finite inputs with NaN or infinity %d times. %s", key, total, advice)
