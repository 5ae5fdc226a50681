"""A worker's memory for requests: its parts of the shared block, and budgets for its heap and outputs."""

import asyncio
import bisect
import mmap
from collections.abc import Callable, Hashable
from functools import partial
from weakref import WeakValueDictionary

from gpu.plan.memory import align
from service.config.units import format_size
from service.ipc.budget import ByteBudget
from service.ipc.layout import ServerLayout
from service.ipc.memory import SharedMemory
from service.protocol.errors import RequestError, unavailable

ALIGNMENT_BYTES = 64
# A request or a response up to this size never waits or is refused for the sake of large ones.
SMALL_BYTES = 1 << 20
# Small requests may take the heap to this many times its budget.
_SMALL_HEADROOM = 3


def aligned(nbytes: int) -> int:
    return align(max(1, nbytes), ALIGNMENT_BYTES)


class FirstFitAllocator:
    """Allocates ranges of a block, first fit.

    Callers wait for space in order, so small requests do not starve a large one. Each owner has at most one
    caller in that queue, so an owner with a backlog does not starve the others.
    """

    def __init__(self, start: int, capacity_bytes: int) -> None:
        self.start, self.capacity_bytes, self.used_bytes = start, capacity_bytes, 0
        self._gaps = [(start, start + capacity_bytes)]
        self._lock = asyncio.Lock()
        self._owner_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._freed = asyncio.Event()

    @property
    def has_waiters(self) -> bool:
        return self._lock.locked()

    def try_allocate(self, nbytes: int) -> int | None:
        """Returns the offset of `nbytes`, or None if no gap is large enough."""
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes:
                self._gaps[index : index + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                self.used_bytes += nbytes
                return start
        return None

    async def allocate(self, nbytes: int, owner: Hashable = None) -> int:
        """Waits for `nbytes`, which must be at most the capacity, and returns their offset."""
        async with self._owner_locks.setdefault(owner, asyncio.Lock()), self._lock:
            while (offset := self.try_allocate(nbytes)) is None:
                self._freed.clear()
                await self._freed.wait()
            return offset

    def free(self, offset: int, nbytes: int) -> None:
        start, end = offset, offset + nbytes
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index > 0 and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))
        self.used_bytes -= nbytes
        self._freed.set()


class MemoryLease:
    """A reference count on one request's memory. It is freed once the handler and the engine have both
    released it."""

    def __init__(self) -> None:
        self.heap_bytes, self._holders = 0, 1
        self.releases: list[Callable[[], None]] = []

    def retain(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        while self.releases and not self._holders:
            self.releases.pop()()


class MemoryPools:
    """A worker's three kinds of request memory.

    The page-locked pool is the fastest. The overflow takes what does not fit there. The heap takes what has
    no place yet: bodies that are compressed or chunked. Large outputs also count against a budget of their
    own, wherever they lie, until they are sent. `unsent_bytes` are in the connections' write buffers.
    """

    def __init__(self, memory: SharedMemory, layout: ServerLayout, worker: int) -> None:
        self.memory, self.heap_bytes, self.unsent_bytes = memory, 0, 0
        self._heap_budget_bytes, self._outputs = layout.heap_bytes, ByteBudget(layout.output_bytes)
        self._pinned = FirstFitAllocator(layout.pool_offset(worker), layout.pool_bytes)
        self._overflow = FirstFitAllocator(layout.overflow_offset(worker), layout.overflow_bytes)
        self._has_overflowed = True

    @property
    def is_short(self) -> bool:
        """Whether requests wait for memory, or unread responses hold too much of it."""
        is_full = self.unsent_bytes + self.heap_bytes >= self._heap_budget_bytes
        is_overdrawn = self._outputs.used_bytes > 2 * self._outputs.capacity_bytes
        return is_full or is_overdrawn or self._outputs.has_waiters or self._overflow.has_waiters

    async def for_outputs(self, nbytes: int, waiting_bytes: int, lease: MemoryLease) -> None:
        """Waits until the budget for large outputs has room for `nbytes`. If it must wait, the request's
        `waiting_bytes` are charged to the heap."""
        if self._outputs.has_waiters or self._outputs.used_bytes + nbytes > self._outputs.capacity_bytes:
            self.charge(max(0, waiting_bytes - lease.heap_bytes), lease)
        await self._outputs.acquire(nbytes)
        lease.releases.append(partial(self._outputs.release, nbytes))

    def count_outputs(self, nbytes: int, lease: MemoryLease) -> None:
        """Counts outputs that exist already against their budget."""
        self._outputs.used_bytes += nbytes
        lease.releases.append(partial(self._outputs.release, nbytes))

    def for_body(self, nbytes: int, lease: MemoryLease) -> int | None:
        """Allocates page-locked memory for a body, or returns None. Bodies leave a quarter of the pool free,
        so that slow uploads cannot crowd out the outputs."""
        is_room = 4 * (self._pinned.used_bytes + nbytes) <= 3 * self._pinned.capacity_bytes
        return self._allocate_pinned(aligned(nbytes), lease) if is_room else None

    async def for_tensors(self, nbytes: int, waiting_bytes: int, owner: Hashable, lease: MemoryLease) -> int:
        """Allocates memory for tensors, waiting for the overflow if the pool is full. `waiting_bytes` are
        charged to the heap, where they stay during that wait."""
        if (offset := self._allocate_pinned(nbytes, lease)) is not None:
            return offset
        if nbytes > self._overflow.capacity_bytes:
            room = format_size(self._overflow.capacity_bytes)
            raise RequestError(
                413,
                f"the inputs and outputs take {format_size(nbytes)}, over the limit of {room} "
                "(four times --max-body-size, and --max-output-size); send fewer rows",
            )
        self.charge(max(0, waiting_bytes - lease.heap_bytes), lease)
        offset, self._has_overflowed = await self._overflow.allocate(nbytes, owner), True
        lease.releases.append(partial(self._overflow.free, offset, nbytes))
        return offset

    def charge(self, nbytes: int, lease: MemoryLease) -> None:
        """Counts heap bytes against the budget. Raises RequestError if other requests have used it up."""
        headroom = _SMALL_HEADROOM if lease.heap_bytes + nbytes <= SMALL_BYTES else 1
        if self.heap_bytes - lease.heap_bytes >= headroom * self._heap_budget_bytes:
            raise unavailable("the server's memory for requests is full")
        if nbytes and not lease.heap_bytes:
            lease.releases.append(partial(self._refund, lease))
        lease.heap_bytes += nbytes
        self.heap_bytes += nbytes

    def trim(self) -> None:
        """Returns an idle overflow's pages to the system."""
        if self._has_overflowed and not self._overflow.used_bytes:
            self.memory.mapping.madvise(mmap.MADV_REMOVE, self._overflow.start, self._overflow.capacity_bytes)
            self._has_overflowed = False

    def _allocate_pinned(self, nbytes: int, lease: MemoryLease) -> int | None:
        if (offset := self._pinned.try_allocate(nbytes)) is not None:
            lease.releases.append(partial(self._pinned.free, offset, nbytes))
        return offset

    def _refund(self, lease: MemoryLease) -> None:
        self.heap_bytes -= lease.heap_bytes
