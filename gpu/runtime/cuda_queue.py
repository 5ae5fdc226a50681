"""A CUDA stream as a queue."""

import itertools
from collections.abc import Sequence
from typing import Any

from gpu.runtime.driver import check, cu, release
from gpu.runtime.queues import Copy, Mark, Queue

# Marks are used in a ring. One that is used again stands for a later point, which is still safe to wait for.
_MARKS = 16
# From here up, one call for all is quicker than a call for each.
_FEWEST_BATCHED_COPIES = 3


class _Event(Mark):
    def __init__(self) -> None:
        self.handle = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def wait(self) -> None:
        check(cu.cuEventSynchronize(self.handle))


class CudaQueue(Queue):
    def __init__(self) -> None:
        self.stream: Any = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._events = [_Event() for _ in range(_MARKS)]
        self._ring = itertools.cycle(self._events)
        self._in_order = cu.CUmemcpyAttributes()
        self._in_order.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM

    def close(self) -> None:
        for event in self._events:
            release(cu.cuEventDestroy(event.handle))
        release(cu.cuStreamDestroy(self.stream))

    def copy(self, copies: Sequence[Copy]) -> None:
        # The driver refuses a batch that has an empty copy in it.
        copies = [copy for copy in copies if copy[2]]
        if len(copies) < _FEWEST_BATCHED_COPIES:
            for copy in copies:
                check(cu.cuMemcpyAsync(*copy, self.stream))
            return
        targets, sources, sizes = zip(*copies, strict=True)
        lists = [*map(cu.CUdeviceptr, targets)], [*map(cu.CUdeviceptr, sources)], list(sizes)
        check(cu.cuMemcpyBatchAsync(*lists, len(copies), [self._in_order], [0], 1, self.stream))

    def mark(self) -> Mark:
        event = next(self._ring)
        check(cu.cuEventRecord(event.handle, self.stream))
        return event

    def follow(self, mark: Mark) -> None:
        if isinstance(mark, _Event):
            check(cu.cuStreamWaitEvent(self.stream, mark.handle, 0))
