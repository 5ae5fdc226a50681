"""Dynamic batching: chooses the waiting requests that run together next. It has no clock and no lock."""

from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from service.ipc.wire import Infer

# A request with more batches left than this lets the others in its queue go between them.
_MAX_BATCHES_IN_A_ROW = 16


@dataclass(frozen=True)
class BatchLimits:
    """A model's largest batch, and how long a request may wait for others to join it."""

    max_rows: int
    max_delay_seconds: float


class RequestSlice(NamedTuple):
    """Rows `start` to `stop` of a request. A request that must run alone is one slice, counted as one row."""

    request: Infer
    arrived: float
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def is_last(self) -> bool:
        return self.stop == (self.request.rows or 1)


class Batcher:
    """Queues requests and forms batches from them.

    A model has one FIFO queue for each shape of row, since nothing is ever padded. The model that has had the
    least device time goes next, so none starves another. Of its queues, the one that has waited longest goes
    first. The models that are `paused` give no batch.
    """

    def __init__(self) -> None:
        self._limits: dict[int, BatchLimits] = {}
        # How much more device time each model has had than the one that ran last. An idle model earns no
        # credit.
        self._lead_seconds: dict[int, float] = {}
        self._queues: dict[Hashable, deque[RequestSlice]] = {}
        self._held: set[Hashable] = set()
        self.paused: Collection[int] = ()

    @property
    def is_empty(self) -> bool:
        return not self._queues

    def open(self, model: int, limits: BatchLimits) -> None:
        self._limits[model], self._lead_seconds[model] = limits, 0

    def close(self, model: int) -> None:
        del self._limits[model], self._lead_seconds[model]

    def charge(self, model: int, seconds: float) -> None:
        """Accounts for the device time of a batch that has run."""
        start = self._lead_seconds[model]
        self._lead_seconds = {key: max(0, lead - start) for key, lead in self._lead_seconds.items()}
        self._lead_seconds[model] = seconds

    def add(self, request: Infer, now: float) -> None:
        """Queues a request. It is split as its batches are taken."""
        self._queues.setdefault(_queue_of(request), deque()).append(
            RequestSlice(request, now, 0, request.rows or 1)
        )

    def hold(self, request: Infer) -> None:
        """Pauses the request's queue until `release`, so that a request's slices keep their order."""
        self._held.add(_queue_of(request))

    def release(self, request: Infer) -> None:
        self._held.discard(_queue_of(request))

    def cancel(self, request_id: int) -> bool:
        """Removes a request unless part of it has been taken. Returns whether it did."""
        for queue in self._queues.values():
            if any(part.request.id == request_id and part.start == 0 for part in queue):
                self.discard(request_id)
                return True
        return False

    def discard(self, request_id: int) -> None:
        """Removes whatever is still queued of a request."""
        rest = {
            key: deque(p for p in queue if p.request.id != request_id) for key, queue in self._queues.items()
        }
        self._queues = {key: queue for key, queue in rest.items() if queue}

    def take(
        self, now: float, accepts: Callable[[Infer, int, bool], bool] | None = None
    ) -> list[RequestSlice]:
        """Returns the next batch that is full or has waited long enough, or an empty list. `accepts` gets the
        batch's first request, its rows and whether it is full. If it declines, it is offered the next."""
        for key in sorted(self._waiting(), key=self._precedence):
            queue = self._queues[key]
            count, closed = self._leading(queue)
            if closed or now >= self._deadline(queue):
                first = queue[0].request
                rows = min(
                    sum(part.rows for part in islice(queue, count)), self._limits[first.model].max_rows
                )
                if accepts and not accepts(first, rows, closed):
                    continue
                if queue[0].rows > rows:
                    return [_split_off(queue, rows, now)]
                if count == len(queue):
                    del self._queues[key]
                return [queue.popleft() for _ in range(count)]
        return []

    def next_deadline(self) -> float | None:
        """When the next queue will have waited long enough, or None if nothing waits."""
        return min((self._deadline(self._queues[key]) for key in self._waiting()), default=None)

    def oldest(self) -> list[RequestSlice]:
        """The first request of each queue that is not held, also of the models that are paused."""
        return [queue[0] for key, queue in self._queues.items() if key not in self._held]

    def _precedence(self, key: Hashable) -> tuple[float, float]:
        first = self._queues[key][0]
        return self._lead_seconds[first.request.model], first.arrived

    def _waiting(self) -> list[Hashable]:
        queues = self._queues.items()
        return [
            key
            for key, queue in queues
            if key not in self._held and queue[0].request.model not in self.paused
        ]

    def _deadline(self, queue: deque[RequestSlice]) -> float:
        return queue[0].arrived + self._limits[queue[0].request.model].max_delay_seconds

    def _leading(self, queue: deque[RequestSlice]) -> tuple[int, bool]:
        """How many slices at the front fit in one batch, and whether that batch is full."""
        room = self._limits[queue[0].request.model].max_rows
        for index, part in enumerate(queue):
            if part.request.rows is None or part.request.isolated or part.rows > room:
                return max(1, index), True
            room -= part.rows
        return len(queue), room == 0


def _split_off(queue: deque[RequestSlice], rows: int, now: float) -> RequestSlice:
    """Takes the first rows of the first request, and leaves the rest in the queue."""
    whole = queue.popleft()
    rest = whole._replace(start=whole.start + rows)
    if rest.rows > _MAX_BATCHES_IN_A_ROW * rows:
        queue.append(rest._replace(arrived=now))
    else:
        queue.appendleft(rest)
    return whole._replace(stop=rest.start)


def _queue_of(request: Infer) -> Hashable:
    first = 0 if request.rows is None else 1
    return request.model, frozenset([(name, tensor.shape[first:]) for name, tensor in request.inputs.items()])
