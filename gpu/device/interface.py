"""The device interface. A GPU is one device; Triton's interpreter on host memory is another."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from gpu.device.lock import DeviceLock
from gpu.device.streams import Stream
from gpu.errors import KernelError
from gpu.graph.tensors import Array
from gpu.kernels.launch import Chip, Kernel
from gpu.kernels.problems import ConvProblem
from gpu.plan.l2.policy import L2Facts
from gpu.progress import Progress
from gpu.providers.interface import CudnnEngine, Failure, Target
from gpu.providers.limits import Limits

# A byte that makes NaN when it fills a float of any width.
NAN_BYTE = 0xFF


class GrowableArena(ABC):
    """Memory that changes its size while the graphs that point into it stay valid.

    `retained_bytes` are those that it has beyond its size, for such graphs.
    """

    address: int
    nbytes = 0
    retained_bytes = 0

    def hold(self) -> AbstractContextManager[int]:
        """Gives the address, which stays valid for the present size until exit."""
        return nullcontext(self.address)

    @abstractmethod
    def grow(self, nbytes: int) -> None:
        """Grows to at least that size. Work that uses the arena may be running."""

    @abstractmethod
    def shrink(self, nbytes: int) -> None:
        """Shrinks to the least that holds that size. The contents are lost, so hold the device's lock."""

    def trim(self, nbytes: int) -> None:  # noqa: B027 (an arena may keep it all)
        """Frees what it can beyond that size, and keeps the contents below."""


class AddressRange(ABC):
    """Device addresses whose memory comes and goes, while the graphs that point into them stay valid."""

    address: int
    nbytes: int

    @abstractmethod
    def map(self) -> None:
        """Gives the addresses memory. Raises OutOfMemoryError if the device is full."""

    @abstractmethod
    def unmap(self) -> None:
        """Frees the memory, which no queued work may use. It waits for no stream."""


class Device(ABC):
    """A device's memory, streams and compiled kernels.

    Hold its `lock` to use an execution context, to capture or time, or to size the L2 set-aside.
    """

    name: str
    description: str
    chip: Chip
    l2: L2Facts | None = None
    # What the driver last reported as set aside for persisting lines.
    set_aside_bytes = 0

    def __init__(self) -> None:
        self.allocations, self.lock = 0, DeviceLock()

    def make_current(self) -> None:  # noqa: B027 (only a GPU needs it)
        """Binds the calling thread to the device. Call it before the thread first uses the device."""

    def synchronize(self) -> None:  # noqa: B027 (only a GPU needs it)
        """Waits for the work of every stream. Raises DeviceError if any has faulted."""

    def target(self, limits: Limits) -> Target:
        """The facts of this device that kernels are chosen from."""
        return Target(self.chip, limits, self.cudnn_engines)

    @contextmanager
    def memory(self, nbytes: int) -> Iterator[int]:
        """Allocates memory until exit, and gives its address."""
        address = self._allocate(max(1, nbytes))
        self.allocations += 1
        try:
            yield address
        finally:
            self._free(address)

    @contextmanager
    def growable(self, nbytes: int) -> Iterator[GrowableArena]:
        with self._reserve() as arena:
            arena.grow(nbytes)
            self.allocations += 1
            yield arena

    @abstractmethod
    def address_range(self, nbytes: int) -> AbstractContextManager[AddressRange]:
        """Reserves whole pages of addresses until exit, with no memory yet."""

    def other_processes(self) -> int:
        """How many other processes have a context on the device, as far as the driver tells."""
        return 0

    def page_locked(self, host: Array) -> AbstractContextManager[None]:
        """Page-locks host memory, so that copies to and from it need no staging."""
        return nullcontext()

    @contextmanager
    def host_memory(self, nbytes: int) -> Iterator[Array]:
        """Page-locked bytes on the host. They have pages of their own, since no page can be locked twice."""
        pages = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
        with self.page_locked(pages):
            yield pages

    @abstractmethod
    def stream(self) -> AbstractContextManager[Stream]:
        """Creates a stream, which lasts until exit."""

    @abstractmethod
    def _reserve(self) -> AbstractContextManager[GrowableArena]: ...

    @abstractmethod
    def _allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def _free(self, address: int) -> None: ...

    @abstractmethod
    def cudnn_engines(self, problem: ConvProblem) -> Sequence[CudnnEngine]:
        """cuDNN's engines for the problem, best first."""

    @abstractmethod
    def prepare(
        self, kernels: Collection[Kernel], progress: Progress, deadline: float = math.inf
    ) -> dict[Kernel, Failure]:
        """Compiles and loads kernels, and returns those that failed. None is begun after the deadline, which
        is on the monotonic clock."""

    def require(self, kernels: Collection[Kernel], progress: Progress) -> None:
        """Compiles and loads kernels. Raises KernelError if one fails."""
        for kernel, (_, detail) in self.prepare(kernels, progress).items():
            raise KernelError(f"the kernel {kernel.function} cannot be used: {detail}")

    def resize_set_aside(self, nbytes: int) -> int:
        """Resets the persisting lines and sizes the set-aside. Returns the size granted, rounded up."""
        return 0

    @abstractmethod
    def opener(self) -> "DeviceOpener | None":
        """What another process calls to open this device. None if only one process at a time may."""

    @abstractmethod
    def library_versions(self) -> dict[str, str]: ...


DeviceOpener = Callable[[], AbstractContextManager[Device]]
