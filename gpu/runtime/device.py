"""What a plan needs of a device. A GPU is one; Triton's interpreter on host memory is another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from gpu.errors import KernelError
from gpu.graph.tensors import Array
from gpu.kernels.launch import Chip, Kernel, Launch
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.l2 import L2Facts, L2Window
from gpu.plan.program import Choice
from gpu.plan.ranking import Engine
from gpu.progress import Progress
from gpu.runtime.compiler import Failure
from gpu.runtime.queues import Queue, Queues
from gpu.runtime.turns import Turns

# Queues work on the device's stream. Nothing is known to be done until `synchronize` returns.
Call = Callable[[], None]
# A byte that makes NaN when it fills a float of any width.
NAN_BYTE = 0xFF


class Growable(ABC):
    """Memory that keeps its address as its size changes, so graphs that point into it stay valid."""

    address: int
    nbytes = 0

    @abstractmethod
    def grow(self, nbytes: int) -> None:
        """To at least that size. Work that uses it may be running."""

    @abstractmethod
    def shrink(self, nbytes: int) -> None:
        """To the least that holds that size. Its contents are lost, so call it in a turn."""


class Device(ABC):
    """Whoever uses the shared arenas, captures, times, or sizes the set-aside does so in a `turn`."""

    name: str
    description: str
    chip: Chip
    l2: L2Facts | None = None
    # What the driver last reported as set aside for persisting lines.
    set_aside_bytes = 0

    def __init__(self) -> None:
        self.allocations, self.turn = 0, Turns()
        self.queues = Queues(Queue(), Queue(), Queue())

    def make_current(self) -> None:  # noqa: B027 (only a GPU needs it)
        """A thread calls this before it first uses the device."""

    @contextmanager
    def memory(self, nbytes: int) -> Iterator[int]:
        """The address of `nbytes` that are freed on exit."""
        address = self._allocate(max(1, nbytes))
        self.allocations += 1
        try:
            yield address
        finally:
            self._free(address)

    @contextmanager
    def growable(self, nbytes: int) -> Iterator[Growable]:
        with self._reserve() as arena:
            arena.grow(nbytes)
            self.allocations += 1
            yield arena

    def pinned(self, host: Array) -> AbstractContextManager[None]:
        """Page-locks host memory, so that copies to and from it need no staging."""
        return nullcontext()

    def aside(self) -> AbstractContextManager[None]:
        """Within it, this thread can upload and record while another runs programs. Recording then runs
        nothing, which only convserve's own kernels allow."""
        return nullcontext()

    @abstractmethod
    def _reserve(self) -> AbstractContextManager[Growable]: ...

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
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def rank(self, problem: ConvProblem) -> Sequence[Engine]:
        """cuDNN's engines for the problem, best first."""

    @abstractmethod
    def prepare(
        self, kernels: Collection[Kernel], progress: Progress, deadline: float = math.inf
    ) -> dict[Kernel, Failure]:
        """Makes the kernels ready for `bind`, and returns those that are not. None is begun after the
        deadline, which is on the monotonic clock."""

    def require(self, kernels: Collection[Kernel], progress: Progress) -> None:
        for kernel, (_, detail) in self.prepare(kernels, progress).items():
            raise KernelError(f"the kernel {kernel.function} cannot be used: {detail}")

    def bind(self, problem: Problem, choice: Choice, addresses: Mapping[str, int]) -> Call:
        """`addresses` has each operand's role, and "workspace"."""
        if choice.launch:
            return self.bind_launch(choice.launch, addresses)
        if not isinstance(problem, ConvProblem):
            raise ValueError("cuDNN runs convolutions only")
        return self._bind_engine(problem, choice.algorithm, addresses)

    @abstractmethod
    def bind_launch(self, launch: Launch, addresses: Mapping[str, int]) -> Call: ...

    @abstractmethod
    def _bind_engine(self, problem: ConvProblem, algorithm: str, addresses: Mapping[str, int]) -> Call: ...

    def resize_set_aside(self, nbytes: int) -> int:
        """Makes every persisting line a normal one, and returns the size granted, which is rounded up."""
        return 0

    @abstractmethod
    def opener(self) -> "Opener":
        """What another process calls to open this device."""

    @abstractmethod
    def library_versions(self) -> dict[str, str]: ...

    @abstractmethod
    def record(self, calls: Sequence[Call]) -> "Recording": ...

    @abstractmethod
    def time(self, call: Call, repeats: int, before: Call | None = None, warm_ups: int = 3) -> list[float]:
        """Microseconds for each of `repeats` calls. `before` runs ahead of each, untimed."""


Opener = Callable[[], AbstractContextManager[Device]]


class Recording(ABC):
    """Calls that are replayed as one."""

    @abstractmethod
    def replay(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def set_window(self, address: int, window: L2Window | None) -> None:
        """Replaces the last copy by one with this access-policy window on every kernel, or by none."""

    @abstractmethod
    def use_window(self, used: bool) -> None:
        """Whether to replay that copy, if there is one. This takes no time."""

    @abstractmethod
    def windows(self) -> list[tuple[int, L2Window]]:
        """The address and window that the driver holds for each kernel."""
