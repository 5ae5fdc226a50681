"""Device memory that grows, shrinks and is paged in place, through CUDA's virtual memory calls."""

from typing import Any

from gpu.device.cuda.driver import check, cu, release
from gpu.device.interface import AddressRange, GrowableArena
from gpu.errors import DeviceError, OutOfMemoryError
from gpu.plan.memory import align


def check_allocation(result: tuple[Any, ...], nbytes: int) -> Any:
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise _out_of_memory(nbytes)
    return check(result)


class _Pages:
    """One device's pages of physical memory."""

    def __init__(self, index: int) -> None:
        self._properties, self._access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
        option = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._page_bytes: int = check(cu.cuMemGetAllocationGranularity(self._properties, option))

    def whole(self, nbytes: int) -> int:
        return align(nbytes, self._page_bytes)

    def map(self, start: int, nbytes: int) -> None:
        """Maps one allocation at reserved addresses. Unmapping it frees it."""
        handle = check_allocation(cu.cuMemCreate(nbytes, self._properties, 0), nbytes)
        try:
            check(cu.cuMemMap(start, nbytes, 0, handle, 0))
        finally:
            release(cu.cuMemRelease(handle))  # the mapping keeps it
        try:
            check_allocation(cu.cuMemSetAccess(start, nbytes, [self._access], 1), nbytes)
        except DeviceError:
            release(cu.cuMemUnmap(start, nbytes))
            raise


class VirtualRange(AddressRange):
    """A range that is mapped as one allocation, which is three times as quick as page by page."""

    def __init__(self, index: int, nbytes: int) -> None:
        self._pages = _Pages(index)
        self.nbytes = self._pages.whole(nbytes)
        self.address = int(check(cu.cuMemAddressReserve(self.nbytes, 0, 0, 0)))

    def map(self) -> None:
        self._pages.map(self.address, self.nbytes)

    def unmap(self) -> None:
        release(cu.cuMemUnmap(self.address, self.nbytes))

    def close(self) -> None:
        release(cu.cuMemAddressFree(self.address, self.nbytes))


class VirtualArena(GrowableArena):
    """An arena that reserves addresses for all of the device's memory, and maps pages as it grows."""

    def __init__(self, index: int) -> None:
        self._pages = _Pages(index)
        self._reserved_bytes = self._pages.whole(check(cu.cuMemGetInfo())[1])
        self.address = int(check(cu.cuMemAddressReserve(self._reserved_bytes, 0, 0, 0)))
        self._pieces: list[tuple[int, int]] = []

    def grow(self, nbytes: int) -> None:
        if nbytes <= self.nbytes:
            return
        start, added = self.address + self.nbytes, self._pages.whole(nbytes) - self.nbytes
        if nbytes > self._reserved_bytes:
            raise _out_of_memory(added)
        self._pages.map(start, added)
        self._pieces.append((start, added))
        self.nbytes += added

    def shrink(self, nbytes: int) -> None:
        while self.nbytes > self._pages.whole(nbytes):
            self._unmap_last()
        self.grow(nbytes)  # a mapping goes whole, with the part that is still needed

    def trim(self, nbytes: int) -> None:
        while self._pieces and self._pieces[-1][0] >= self.address + nbytes:
            self._unmap_last()

    def close(self) -> None:
        self.shrink(0)
        release(cu.cuMemAddressFree(self.address, self._reserved_bytes))

    def _unmap_last(self) -> None:
        release(cu.cuCtxSynchronize())
        start, removed = self._pieces.pop()
        release(cu.cuMemUnmap(start, removed))
        self.nbytes -= removed


def _out_of_memory(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"the GPU has {check(cu.cuMemGetInfo())[0] >> 20} MiB free, and {nbytes >> 20} MiB are needed; "
        "lower --max-batch-size or --workspace-limit"
    )
