"""An arena of plain allocations, for a device without CUDA's virtual memory calls, such as a vGPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from gpu.device.interface import Device, GrowableArena


@dataclass(eq=False)
class _Block:
    address: int
    nbytes: int
    resources: ExitStack = field(repr=False)
    holders: int = 0


class PlainArena(GrowableArena):
    """An arena that grows by allocating a larger block. A smaller one stays for as long as it is held."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[_Block] = []
        self._add(0)

    def grow(self, nbytes: int) -> None:
        if nbytes > self.nbytes:
            self._add(nbytes)

    def shrink(self, nbytes: int) -> None:
        if nbytes < self.nbytes and not self._blocks[-1].holders:
            self._blocks.pop().resources.close()
            if not self._blocks or self._blocks[-1].nbytes < nbytes:
                self._add(nbytes)
            self._free_unheld()

    @contextmanager
    def hold(self) -> Iterator[int]:
        block = self._blocks[-1]
        block.holders += 1
        try:
            yield block.address
        finally:
            block.holders -= 1
            self._free_unheld()

    def close(self) -> None:
        while self._blocks:
            self._blocks.pop().resources.close()

    def _add(self, nbytes: int) -> None:
        stack = ExitStack()
        self._blocks.append(_Block(stack.enter_context(self._device.memory(nbytes)), nbytes, stack))
        self._free_unheld()

    def _free_unheld(self) -> None:
        *older, newest = self._blocks
        for block in (block for block in older if not block.holders):
            self._blocks.remove(block)
            block.resources.close()
        self.address, self.nbytes = newest.address, newest.nbytes
        self.retained_bytes = sum(block.nbytes for block in self._blocks[:-1])
