"""Device memory that grows and shrinks in place, through CUDA's virtual memory calls."""

from typing import Any

from gpu.device.cuda.driver import check, cu, release
from gpu.device.interface import GrowableArena
from gpu.errors import OutOfMemoryError
from gpu.plan.memory import align


def check_allocation(result: tuple[Any, ...], nbytes: int) -> Any:
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise _out_of_memory(nbytes)
    return check(result)


class VirtualArena(GrowableArena):
    """An arena that reserves addresses for all of the device's memory, and maps pages as it grows."""

    def __init__(self, index: int) -> None:
        self._properties, self._access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
        option = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._page_bytes: int = check(cu.cuMemGetAllocationGranularity(self._properties, option))
        self._reserved_bytes = self._whole_pages(check(cu.cuMemGetInfo())[1])
        self.address = int(check(cu.cuMemAddressReserve(self._reserved_bytes, 0, 0, 0)))
        self._pieces: list[tuple[int, int]] = []

    def grow(self, nbytes: int) -> None:
        if nbytes <= self.nbytes:
            return
        start, added = self.address + self.nbytes, self._whole_pages(nbytes) - self.nbytes
        if nbytes > self._reserved_bytes:
            raise _out_of_memory(added)
        handle = check_allocation(cu.cuMemCreate(added, self._properties, 0), added)
        try:
            check(cu.cuMemMap(start, added, 0, handle, 0))
        finally:
            release(cu.cuMemRelease(handle))  # the mapping keeps it
        self._pieces.append((start, added))
        check(cu.cuMemSetAccess(start, added, [self._access], 1))
        self.nbytes += added

    def shrink(self, nbytes: int) -> None:
        while self.nbytes > self._whole_pages(nbytes):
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

    def _whole_pages(self, nbytes: int) -> int:
        return align(nbytes, self._page_bytes)


def _out_of_memory(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"the GPU has {check(cu.cuMemGetInfo())[0] >> 20} MiB free, and {nbytes >> 20} MiB are needed; "
        "lower --max-batch-size or --workspace-limit"
    )
