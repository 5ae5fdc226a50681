"""The memory that workers and engines share: the server's own block, and the regions of clients."""

import mmap
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gpu.graph.tensors import Array
from service.ipc.region_mapping import RegionMapping, map_region
from service.protocol.tensors import STRINGS, from_bytes, name_of

SERVER_BLOCK = -1


class Region(NamedTuple):
    """A client's registered part of a file in /dev/shm. `path` leads to the supervisor's descriptor."""

    serial: int
    name: str
    key: str
    offset: int
    nbytes: int
    path: str


class SharedTensor(NamedTuple):
    """Where a tensor lies in shared memory. `block` is a region's serial, or SERVER_BLOCK."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    block: int = SERVER_BLOCK


class SharedMemory:
    """One process's mappings of the server's block and of clients' regions. A region's mapping lasts until
    the last array that lies in it is gone."""

    def __init__(self, descriptor: int) -> None:
        self.mapping = mmap.mmap(descriptor, 0)
        self.bytes: Array = np.frombuffer(self.mapping, np.uint8)
        self.blocks: dict[int, Array] = {SERVER_BLOCK: self.bytes}
        self._addresses = {SERVER_BLOCK: self.bytes.ctypes.data}
        self._mappings: dict[int, RegionMapping] = {}

    def set_regions(self, regions: Collection[Region]) -> None:
        """Maps the regions that are new, and forgets those not listed. One that its client has truncated is
        left out."""
        blocks, mappings = {SERVER_BLOCK: self.bytes}, {}
        for serial, _, _, offset, nbytes, path in regions:
            if serial in self._mappings:
                mappings[serial], blocks[serial] = self._mappings[serial], self.blocks[serial]
                continue
            with suppress(OSError, ValueError):
                mappings[serial], blocks[serial] = map_region(path, offset, nbytes)
        self.blocks, self._mappings = blocks, mappings
        self._addresses = {serial: block.ctypes.data for serial, block in blocks.items()}

    def is_whole(self, serial: int) -> bool:
        """Whether a region is mapped, and its client has not cut its file short."""
        return serial in self._mappings and self._mappings[serial].is_whole

    def has_faulted(self, tensors: Iterable[SharedTensor | None]) -> bool:
        """Whether this process has touched one of these tensors' regions beyond the end of its file."""
        mappings = self._mappings
        return bool(mappings) and any(x and x.block in mappings and mappings[x.block].is_cut for x in tensors)

    def address(self, tensor: SharedTensor) -> int:
        """Where a tensor starts. It is quicker than asking its array."""
        return self._addresses[tensor.block] + tensor.offset

    def raw(self, tensor: SharedTensor) -> Array:
        """A tensor's bytes, without a copy."""
        return self.blocks[tensor.block][tensor.offset : tensor.offset + tensor.nbytes]

    def view(self, tensor: SharedTensor) -> Array:
        """A tensor as an array, without a copy unless it holds strings."""
        if tensor.dtype == STRINGS:
            return from_bytes(self.raw(tensor).data, tensor.dtype, tensor.shape)
        return np.ndarray(tensor.shape, tensor.dtype, self.blocks[tensor.block], tensor.offset)

    def locate(self, array: Array) -> SharedTensor | None:
        """Finds where an array lies in shared memory. Returns None unless an engine can use it in place."""
        if array.base is None or not (array.flags.c_contiguous and array.flags.aligned):
            return None
        address = array.ctypes.data
        for serial, start in self._addresses.items():
            if start <= address <= start + self.blocks[serial].nbytes - max(1, array.nbytes):
                return SharedTensor(name_of(array.dtype), array.shape, address - start, array.nbytes, serial)
        return None
