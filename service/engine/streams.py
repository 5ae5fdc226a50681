"""Chooses the stream that a batch is launched on. It has no clock and no lock."""

from collections.abc import Sequence
from typing import NamedTuple

from gpu.runtime.executor import MAX_IN_FLIGHT


class BatchTraits(NamedTuple):
    """What the choice needs to know of a batch. The first `streams` of the device's can run it.

    It `overlaps` if its launch returns before it has run. One that is `isolated` may be to blame for the end
    of an engine, and has the device to itself. It `is_long` if other models should not wait for it.
    """

    model: int
    rows: int
    is_full: bool = False
    streams: int = 1
    overlaps: bool = True
    isolated: bool = False
    is_long: bool = False


class StreamChooser:
    """Places one batch. `queues` has the batches in flight on each stream. Offer it the waiting batches, in
    their order of precedence, until it accepts one."""

    def __init__(self, queues: Sequence[Sequence[BatchTraits]]) -> None:
        self._queues, self._idle = queues, [index for index, queue in enumerate(queues) if not queue]
        self._is_closed = any(batch.isolated for queue in queues for batch in queue)
        self._has_declined = False
        self.stream, self.batch = 0, BatchTraits(0, 0)

    def accepts(self, batch: BatchTraits) -> bool:
        """Whether the batch can be launched now. If so, it becomes `batch`, for `stream`.

        Once one is declined, none is queued behind another, so that the streams fall idle for it.
        """
        if batch.isolated and any(self._queues):
            self._is_closed = True
        stream = None if self._is_closed else self._idle_stream(batch)
        if stream is None and not (self._is_closed or self._has_declined):
            stream = self._busy_stream(batch)
        if stream is None:
            self._has_declined = True
            return False
        self.stream, self.batch = stream, batch
        return True

    def _idle_stream(self, batch: BatchTraits) -> int | None:
        """The last that can run it, which keeps the first for what runs only there. A model with a long batch
        in flight leaves one stream to the others."""
        is_running = any(other.model == batch.model for queue in self._queues for other in queue)
        if batch.is_long and is_running and len(self._idle) == 1:
            return None
        return max((index for index in self._idle if index < batch.streams), default=None)

    def _busy_stream(self, batch: BatchTraits) -> int | None:
        """A stream on which it pays to queue, so that its copies overlap the kernels ahead. A small batch
        does better to wait and grow, and one that would block must not hold up an answer. With several
        streams, another model's batch is not waited for."""
        for index, queue in enumerate(self._queues[: batch.streams]):
            if 0 < len(queue) < MAX_IN_FLIGHT and batch.overlaps and (ahead := queue[-1]).overlaps:
                may_follow = ahead.model == batch.model or len(self._queues) == 1
                if may_follow and (batch.is_full or batch.rows >= ahead.rows):
                    return index
        return None
