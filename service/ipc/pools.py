"""A worker's memory for requests: its parts of the shared block, and a budget for its heap."""

import asyncio
import bisect
import mmap
from collections.abc import Callable, Hashable
from functools import partial
from weakref import WeakValueDictionary

from gpu.plan.memory import align
from service.config.units import format_size
from service.ipc.layout import Layout
from service.ipc.memory import SharedMemory
from service.protocol.errors import RequestError, unavailable

ALIGNMENT_BYTES = 64


def aligned(nbytes: int) -> int:
    return align(max(1, nbytes), ALIGNMENT_BYTES)


class Allocator:
    """First fit. Callers wait their turn for space, so a large request is not starved by small ones. Each
    owner has one caller in that line, so one with a backlog does not starve the others."""

    def __init__(self, start: int, capacity_bytes: int) -> None:
        self.start, self.capacity_bytes, self.used_bytes = start, capacity_bytes, 0
        self._gaps = [(start, start + capacity_bytes)]
        self._turn = asyncio.Lock()
        self._lines: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._freed = asyncio.Event()

    def take_now(self, nbytes: int) -> int | None:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes:
                self._gaps[index : index + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                self.used_bytes += nbytes
                return start
        return None

    async def take(self, nbytes: int, owner: Hashable = None) -> int:
        """The offset of `nbytes`, which must be at most the capacity."""
        async with self._lines.setdefault(owner, asyncio.Lock()), self._turn:
            while (offset := self.take_now(nbytes)) is None:
                self._freed.clear()
                await self._freed.wait()
            return offset

    def give_back(self, offset: int, nbytes: int) -> None:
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


class Claims:
    """One request's memory. It is given back once both its handler and the engine have let go."""

    def __init__(self) -> None:
        self.heap_bytes, self._holders = 0, 1
        self.releases: list[Callable[[], None]] = []

    def hold(self) -> None:
        self._holders += 1

    def let_go(self) -> None:
        self._holders -= 1
        while self.releases and not self._holders:
            self.releases.pop()()


class Pools:
    """The page-locked pool is the quick one. The overflow takes what does not fit there, and the heap what
    has no place yet: bodies that are compressed or chunked, and answers that a client has not read."""

    def __init__(self, memory: SharedMemory, layout: Layout, worker: int) -> None:
        self.memory, self.heap_bytes = memory, 0
        self._pinned = Allocator(layout.pool_offset(worker), layout.pool_bytes)
        self._overflow = Allocator(layout.overflow_offset(worker), layout.overflow_bytes)
        self._has_overflowed = True

    def for_body(self, nbytes: int, claims: Claims) -> int | None:
        """Bodies leave a quarter of the pool alone, so slow uploads cannot crowd out the outputs."""
        is_room = 4 * (self._pinned.used_bytes + nbytes) <= 3 * self._pinned.capacity_bytes
        return self._take_pinned(aligned(nbytes), claims) if is_room else None

    async def for_tensors(self, nbytes: int, waiting_bytes: int, owner: Hashable, claims: Claims) -> int:
        """`waiting_bytes` stay on the heap for as long as this has to wait."""
        if (offset := self._take_pinned(nbytes, claims)) is not None:
            return offset
        if nbytes > self._overflow.capacity_bytes:
            room = format_size(self._overflow.capacity_bytes)
            raise RequestError(
                413, f"the inputs and outputs take {format_size(nbytes)}, over {room}; send fewer rows"
            )
        self.charge(max(0, waiting_bytes - claims.heap_bytes), claims)
        offset, self._has_overflowed = await self._overflow.take(nbytes, owner), True
        claims.releases.append(partial(self._overflow.give_back, offset, nbytes))
        return offset

    def charge(self, nbytes: int, claims: Claims) -> None:
        """For bytes on the heap. Raises RequestError if other requests have used up the budget."""
        self.require_room(claims)
        if nbytes and not claims.heap_bytes:
            claims.releases.append(partial(self._refund, claims))
        claims.heap_bytes += nbytes
        self.heap_bytes += nbytes

    def require_room(self, claims: Claims) -> None:
        if self.heap_bytes - claims.heap_bytes >= self._overflow.capacity_bytes:
            raise unavailable("the server's memory for requests is full")

    def tidy(self) -> None:
        """Returns an idle overflow's pages to the system."""
        if self._has_overflowed and not self._overflow.used_bytes:
            self.memory.mapping.madvise(mmap.MADV_REMOVE, self._overflow.start, self._overflow.capacity_bytes)
            self._has_overflowed = False

    def _take_pinned(self, nbytes: int, claims: Claims) -> int | None:
        if (offset := self._pinned.take_now(nbytes)) is not None:
            claims.releases.append(partial(self._pinned.give_back, offset, nbytes))
        return offset

    def _refund(self, claims: Claims) -> None:
        self.heap_bytes -= claims.heap_bytes
