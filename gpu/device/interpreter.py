"""A device that runs the same plans and kernels on host memory, in Triton's interpreter. It is for tests.

Running needs TRITON_INTERPRET=1 before Triton is first imported, and has no bfloat16.
"""

import ctypes
import math
import mmap
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from graphlib import TopologicalSorter

import numpy as np

from gpu.device.compiler import jit_function
from gpu.device.interface import NAN_BYTE, AddressRange, Device, DeviceOpener, GrowableArena
from gpu.device.streams import Call, CapturedGraph, Copy, Event, Stream
from gpu.errors import DeviceError, OutOfMemoryError
from gpu.graph.tensors import Array
from gpu.kernels.launch import H100, Kernel, Launch, nested
from gpu.kernels.problems import ConvProblem
from gpu.plan.budget import whole_pages
from gpu.plan.l2.policy import L2Window
from gpu.progress import Progress
from gpu.providers.interface import CudnnEngine, Failure

_ARENA_BYTES = 256 << 20


class InterpreterDevice(Device):
    name = "interpreter"
    description = "Triton's interpreter"
    chip = H100

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Array] = {}
        self.prepared: set[Kernel] = set()

    def _allocate(self, nbytes: int) -> int:
        """Allocates NaN, so that reading what nothing wrote shows in the result."""
        block = np.full(nbytes, NAN_BYTE, np.uint8)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def _free(self, address: int) -> None:
        del self._blocks[address]

    @contextmanager
    def _reserve(self) -> Iterator[GrowableArena]:
        yield _HostArena()

    def address_range(self, nbytes: int) -> nullcontext[AddressRange]:
        return nullcontext(_HostRange(whole_pages(nbytes)))

    def stream(self) -> nullcontext[Stream]:
        return nullcontext(InterpreterStream())

    def cudnn_engines(self, problem: ConvProblem) -> Sequence[CudnnEngine]:
        return ()

    def prepare(
        self, kernels: Collection[Kernel], progress: Progress, deadline: float = math.inf
    ) -> dict[Kernel, Failure]:
        self.prepared.update(kernels)
        return {}

    def opener(self) -> DeviceOpener:
        return _open

    def library_versions(self) -> dict[str, str]:
        return {}


class InterpreterStream(Stream):
    """A stream that does its work as it is queued."""

    def write(self, address: int, array: Array) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def read(self, address: int, array: Array) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, copies: Sequence[Copy]) -> None:
        for target, source, nbytes in copies:
            ctypes.memmove(target, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def synchronize(self) -> None:
        """Calls are finished when they return."""

    def record_event(self) -> Event:
        return Event()

    def wait_event(self, event: Event) -> None:
        """Every event has been reached."""

    def _bind_cudnn(self, problem: ConvProblem, algorithm: str, addresses: Mapping[str, int]) -> Call:
        raise DeviceError("the interpreter has no cuDNN")

    def bind_launch(self, launch: Launch, addresses: Mapping[str, int]) -> Call:
        import triton.language as tl

        function = jit_function(launch.kernel)
        pointers = {
            role: _pointer(addresses[role], tl.uint8 if dtype == "bool" else getattr(tl, dtype))
            for role, dtype in launch.kernel.pointers
        }
        arguments = dict.fromkeys(function.arg_names) | nested(pointers | dict(launch.sizes))
        arguments |= dict(launch.kernel.constants)

        def call() -> None:
            with np.errstate(all="ignore"):
                function[launch.grid](**arguments)

        return call

    def capture(
        self, calls: Sequence[Call], warm_up: bool = True, after: Sequence[Sequence[int]] = ()
    ) -> CapturedGraph:
        """The calls run as far out of their order as `after` allows, so that a missing dependency shows."""
        if not after:
            return _CallList(tuple(calls))
        sorter, ready, ordered = TopologicalSorter(dict(enumerate(after))), list[int](), []
        sorter.prepare()
        while ready := sorted([*ready, *sorter.get_ready()]):
            sorter.done(index := ready.pop())
            ordered.append(calls[index])
        return _CallList(tuple(ordered))

    def time(self, call: Call, repeats: int, before: Call | None = None, warm_ups: int = 3) -> list[float]:
        times = []
        for _ in range(repeats):
            if before:
                before()
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
        return times


class _HostArena(GrowableArena):
    def __init__(self) -> None:
        self._pages = np.frombuffer(
            mmap.mmap(-1, _ARENA_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8
        )
        self.address = self._pages.ctypes.data

    def grow(self, nbytes: int) -> None:
        if nbytes > _ARENA_BYTES:
            raise OutOfMemoryError(
                f"{nbytes >> 20} MiB are needed, and the interpreter has {_ARENA_BYTES >> 20}"
            )
        self._pages[self.nbytes : nbytes] = NAN_BYTE
        self.nbytes = max(self.nbytes, nbytes)

    def shrink(self, nbytes: int) -> None:
        self._pages[: self.nbytes] = NAN_BYTE
        self.nbytes = min(self.nbytes, nbytes)


class _HostRange(AddressRange):
    """It holds NaN while it is not mapped, so that a run without its weights shows in the result."""

    def __init__(self, nbytes: int) -> None:
        self._pages = np.full(nbytes, NAN_BYTE, np.uint8)
        self.address, self.nbytes = self._pages.ctypes.data, nbytes

    def map(self) -> None:
        """The memory is always there."""

    def unmap(self) -> None:
        self._pages[:] = NAN_BYTE


def _open() -> nullcontext[Device]:
    return nullcontext(InterpreterDevice())


def _pointer(address: int, dtype: object) -> object:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    pointer_type = tl.pointer_type(dtype)
    return tl.tensor(TensorHandle(np.array([address], np.uint64), pointer_type), pointer_type)


@dataclass(frozen=True)
class _CallList(CapturedGraph):
    calls: tuple[Call, ...]

    def replay(self) -> None:
        for call in self.calls:
            call()

    def close(self) -> None:
        """It holds nothing."""

    def set_window(self, address: int, window: L2Window | None) -> None:
        """Host memory has no persisting lines."""

    def use_window(self, used: bool) -> None:
        """There is no copy to use."""

    def windows(self) -> list[tuple[int, L2Window]]:
        return []
