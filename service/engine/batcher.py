"""Which waiting requests run together next. It keeps no clock and takes no lock."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from service.engine.messages import Infer


@dataclass(frozen=True)
class Limits:
    max_rows: int
    max_delay_seconds: float


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of a request. One that must run alone is one piece, counted as one row."""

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
    """First come, first served within a model; between models, the one that has waited longest."""

    def __init__(self, limits: Mapping[str, Limits]) -> None:
        self._limits = limits
        self._queues: dict[str, deque[Piece]] = {model: deque() for model in limits}

    def add(self, request: Infer, now: float) -> None:
        rows, most = request.rows or 1, self._limits[request.model].max_rows
        pieces = (Piece(request, now, start, min(rows, start + most)) for start in range(0, rows, most))
        self._queues[request.model].extend(pieces)

    def cancel(self, request_id: int) -> bool:
        """Removes a request of which nothing has been taken yet."""
        for queue in self._queues.values():
            if any(piece.request.id == request_id and piece.start == 0 for piece in queue):
                self.discard(request_id)
                return True
        return False

    def discard(self, request_id: int) -> None:
        for model, queue in self._queues.items():
            self._queues[model] = deque(piece for piece in queue if piece.request.id != request_id)

    def take(self, now: float) -> list[Piece]:
        """A batch that is full or has waited long enough; empty if there is none."""
        for model in sorted(self._waiting(), key=lambda model: self._queues[model][0].arrived):
            queue = self._queues[model]
            count, closed = self._leading(model)
            if closed or now >= self._deadline(model):
                return [queue.popleft() for _ in range(count)]
        return []

    def next_deadline(self) -> float | None:
        return min(map(self._deadline, self._waiting()), default=None)

    def _waiting(self) -> list[str]:
        return [model for model, queue in self._queues.items() if queue]

    def _deadline(self, model: str) -> float:
        return self._queues[model][0].arrived + self._limits[model].max_delay_seconds

    def _leading(self, model: str) -> tuple[int, bool]:
        """How many pieces from the front fit together, and whether no later one could join them."""
        room = self._limits[model].max_rows
        for index, piece in enumerate(self._queues[model]):
            if piece.request.rows is None or piece.rows > room:
                return max(1, index), True
            room -= piece.rows
        return len(self._queues[model]), room == 0
