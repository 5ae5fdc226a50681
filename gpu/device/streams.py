"""The interfaces of streams, events and captured graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from gpu.graph.tensors import Array
from gpu.kernels.launch import Launch
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.l2.policy import L2Window
from gpu.providers.interface import Candidate

# Queues work on the stream that it was bound to. Nothing is known to be done until that synchronizes.
Call = Callable[[], None]
# A target, a source and a size in bytes. Each address is on the device or on the host.
Copy = tuple[int, int, int]


class Event:
    """A point in a stream. This base class is one that has already been reached."""

    def synchronize(self) -> None:
        """Waits until all the work before it is done."""

    def query(self) -> bool:
        """Whether that work is done. It does not wait."""
        return True


class CapturedGraph(ABC):
    """Calls that are replayed as one, on the stream that captured them."""

    @abstractmethod
    def replay(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def set_window(self, address: int, window: L2Window | None) -> None:
        """Makes a copy of the graph with this access-policy window on every kernel. None drops the copy."""

    @abstractmethod
    def use_window(self, used: bool) -> None:
        """Chooses whether to replay that copy, if there is one. This takes no time."""

    @abstractmethod
    def windows(self) -> list[tuple[int, L2Window]]:
        """The address and window that the driver holds for each kernel."""


class Stream(ABC):
    """A queue of work on a device. Streams run side by side, unless one waits for another's event."""

    @abstractmethod
    def write(self, address: int, array: Array) -> None:
        """Queues a copy of a contiguous array to the device. Unless it is page-locked, it may be freed."""

    @abstractmethod
    def read(self, address: int, array: Array) -> None:
        """Queues a copy from the device into a contiguous array."""

    @abstractmethod
    def copy(self, copies: Sequence[Copy]) -> None:
        """Queues copies, in any order. Their host memory must stay as it is until they are done."""

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def record_event(self) -> Event: ...

    @abstractmethod
    def wait_event(self, event: Event) -> None:
        """Makes the work that is queued from now on start after the event."""

    def bind(self, problem: Problem, candidate: Candidate, addresses: Mapping[str, int]) -> Call:
        """A call that runs a candidate. `addresses` has each operand's role, and "workspace"."""
        if candidate.launch:
            return self.bind_launch(candidate.launch, addresses)
        if not isinstance(problem, ConvProblem):
            raise ValueError("cuDNN runs convolutions only")
        return self._bind_cudnn(problem, candidate.algorithm, addresses)

    @abstractmethod
    def bind_launch(self, launch: Launch, addresses: Mapping[str, int]) -> Call:
        """A call that launches a Triton kernel, which the device must have prepared."""

    @abstractmethod
    def _bind_cudnn(self, problem: ConvProblem, algorithm: str, addresses: Mapping[str, int]) -> Call: ...

    @abstractmethod
    def capture(
        self, calls: Sequence[Call], warm_up: bool = True, after: Sequence[Sequence[int]] = ()
    ) -> CapturedGraph:
        """Captures calls as a graph. To `warm_up` runs them once first, as cuDNN's kernels need.

        Each call waits for the one before it, or else for those at the indices that `after` has for it.
        """

    @abstractmethod
    def time(self, call: Call, repeats: int, before: Call | None = None, warm_ups: int = 3) -> list[float]:
        """Microseconds for each of `repeats` calls. `before` runs ahead of each, untimed."""
