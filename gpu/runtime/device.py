"""What a plan needs of a device. A GPU is one; Triton's interpreter on host memory is another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from gpu.graph.ir import Array
from gpu.kernels.launch import Kernel
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.l2 import L2Facts, L2Window
from gpu.plan.program import Choice
from gpu.plan.ranking import Engine
from gpu.progress import Progress

# Queues work on the device's stream. Nothing is known to be done until `synchronize` returns.
Call = Callable[[], None]
# A byte that makes NaN when it fills a float of any width.
NAN_BYTE = 0xFF


class Device(ABC):
    name: str
    description: str
    l2: L2Facts | None = None
    allocations = 0

    @contextmanager
    def memory(self, nbytes: int) -> Iterator[int]:
        """The address of `nbytes` that are freed on exit."""
        address = self._allocate(max(1, nbytes))
        self.allocations += 1
        try:
            yield address
        finally:
            self._free(address)

    @abstractmethod
    def _allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def _free(self, address: int) -> None: ...

    @abstractmethod
    def write(self, address: int, array: Array) -> None:
        """Queues a copy of a contiguous array. Unless it is page-locked, it may be freed at once."""

    @abstractmethod
    def read(self, address: int, array: Array) -> None:
        """Queues a copy into a contiguous array."""

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def rank(self, problem: ConvProblem) -> Sequence[Engine]:
        """cuDNN's engines for the problem, best first."""

    @abstractmethod
    def prepare(self, kernels: Collection[Kernel], progress: Progress) -> None:
        """Makes the kernels ready for `bind`."""

    @abstractmethod
    def bind(self, problem: Problem, choice: Choice, addresses: Mapping[str, int]) -> Call:
        """`addresses` has each operand's role, and "workspace"."""

    @abstractmethod
    def record(self, calls: Sequence[Call]) -> "Recording": ...

    @abstractmethod
    def time(self, call: Call, repeats: int, before: Call | None = None) -> list[float]:
        """Microseconds for each of `repeats` calls. `before` runs ahead of each, untimed."""


class Recording(ABC):
    """Calls that are replayed as one."""

    @abstractmethod
    def replay(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def set_window(self, address: int, window: L2Window) -> None:
        """Puts an access-policy window on every kernel. An empty one removes it."""

    @abstractmethod
    def windows(self) -> list[tuple[int, L2Window]]:
        """The address and window that the driver holds for each kernel."""
