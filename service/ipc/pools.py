"""A worker's memory for requests: its parts of the shared block, and a budget for its heap."""

import asyncio
import bisect
import mmap
from collections.abc import Callable, Hashable
from functools import partial
from weakref import WeakValueDictionary

from gpu.plan.memory import align
from service.config.units import format_size
from service.ipc.layout import ServerLayout
from service.ipc.memory import SharedMemory
from service.protocol.errors import RequestError, unavailable

ALIGNMENT_BYTES = 64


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
    no place yet: bodies that are compressed or chunked, and responses that a client has not read.
    """

    def __init__(self, memory: SharedMemory, layout: ServerLayout, worker: int) -> None:
        self.memory, self.heap_bytes = memory, 0
        self._pinned = FirstFitAllocator(layout.pool_offset(worker), layout.pool_bytes)
        self._overflow = FirstFitAllocator(layout.overflow_offset(worker), layout.overflow_bytes)
        self._has_overflowed = True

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
                413, f"the inputs and outputs take {format_size(nbytes)}, over {room}; send fewer rows"
            )
        self.charge(max(0, waiting_bytes - lease.heap_bytes), lease)
        offset, self._has_overflowed = await self._overflow.allocate(nbytes, owner), True
        lease.releases.append(partial(self._overflow.free, offset, nbytes))
        return offset

    def charge(self, nbytes: int, lease: MemoryLease) -> None:
        """Counts heap bytes against the budget. Raises RequestError if other requests have used it up."""
        self.require_room(lease)
        if nbytes and not lease.heap_bytes:
            lease.releases.append(partial(self._refund, lease))
        lease.heap_bytes += nbytes
        self.heap_bytes += nbytes

    def require_room(self, lease: MemoryLease) -> None:
        """Raises RequestError if other requests have used up the heap's budget."""
        if self.heap_bytes - lease.heap_bytes >= self._overflow.capacity_bytes:
            raise unavailable("the server's memory for requests is full")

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
