"""One block of memory that the HTTP process hands out and the engine reads and writes."""

import asyncio
import bisect
import mmap
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from gpu.graph.tensors import Array
from service.tensors import from_bytes

_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class SharedTensor:
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


class SharedMemory:
    def __init__(self, descriptor: int) -> None:
        self.bytes: Array = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)

    def raw(self, tensor: SharedTensor) -> memoryview:
        return self.bytes[tensor.offset : tensor.offset + tensor.nbytes].data

    def view(self, tensor: SharedTensor) -> Array:
        return from_bytes(self.raw(tensor), tensor.dtype, tensor.shape)


def aligned(nbytes: int) -> int:
    return max(1, -(-nbytes // _ALIGNMENT_BYTES)) * _ALIGNMENT_BYTES


class Allocator:
    """First fit. Callers wait their turn for space, so a large request is not starved by small ones. Each
    owner has one caller in that line, so one with a backlog does not starve the others."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._gaps = [(0, capacity_bytes)]
        self._turn = asyncio.Lock()
        self._lines: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._freed = asyncio.Event()

    async def take(self, nbytes: int, owner: Hashable = None) -> int:
        """The offset of `nbytes`, which must be at most the capacity."""
        async with self._lines.setdefault(owner, asyncio.Lock()), self._turn:
            while True:
                for index, (start, end) in enumerate(self._gaps):
                    if end - start >= nbytes:
                        self._gaps[index : index + 1] = (
                            [(start + nbytes, end)] if end - start > nbytes else []
                        )
                        return start
                self._freed.clear()
                await self._freed.wait()

    def give_back(self, offset: int, nbytes: int) -> None:
        start, end = offset, offset + nbytes
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index > 0 and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))
        self._freed.set()
