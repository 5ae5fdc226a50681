"""A CUDA stream and its events."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gpu.device.cuda.cudnn_engines import Cudnn
from gpu.device.cuda.driver import check, cu, release
from gpu.device.cuda.graph import CudaGraph
from gpu.device.cuda.kernel import LoadedKernel
from gpu.device.cuda.timing import time_calls
from gpu.device.streams import Call, CapturedGraph, Copy, Event, Stream
from gpu.graph.tensors import Array
from gpu.kernels.launch import Kernel, Launch
from gpu.kernels.problems import ConvProblem

# Events are used in a ring. One that is recorded again marks a later point, which is still safe to wait for.
_EVENTS = 16
# From here up, one call for all is quicker than a call for each.
_MIN_BATCHED_COPIES = 3


class _CudaEvent(Event):
    def __init__(self) -> None:
        self.handle = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def synchronize(self) -> None:
        check(cu.cuEventSynchronize(self.handle))

    def query(self) -> bool:
        if (result := cu.cuEventQuery(self.handle))[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check(result)
        return True


class CudaStream(Stream):
    """A non-blocking stream, which launches its device's `kernels` and cuDNN plans. It captures and times
    within `exclusive`, which keeps other threads off the device."""

    def __init__(
        self,
        exclusive: Callable[[], AbstractContextManager[None]],
        kernels: Mapping[Kernel, LoadedKernel],
        cudnn: Cudnn,
    ) -> None:
        self._exclusive, self._kernels, self._cudnn = exclusive, kernels, cudnn
        self.handle: Any = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._events = [_CudaEvent() for _ in range(_EVENTS)]
        self._ring = itertools.cycle(self._events)
        self._in_order = cu.CUmemcpyAttributes()
        self._in_order.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM

    def close(self) -> None:
        release(cu.cuStreamSynchronize(self.handle))
        for event in self._events:
            release(cu.cuEventDestroy(event.handle))
        release(cu.cuStreamDestroy(self.handle))

    def write(self, address: int, array: Array) -> None:
        check(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.handle))

    def read(self, address: int, array: Array) -> None:
        check(cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.handle))

    def copy(self, copies: Sequence[Copy]) -> None:
        # The driver refuses a batch that has an empty copy in it.
        copies = [copy for copy in copies if copy[2]]
        if len(copies) < _MIN_BATCHED_COPIES:
            for copy in copies:
                check(cu.cuMemcpyAsync(*copy, self.handle))
            return
        targets, sources, sizes = zip(*copies, strict=True)
        lists = [*map(cu.CUdeviceptr, targets)], [*map(cu.CUdeviceptr, sources)], list(sizes)
        check(cu.cuMemcpyBatchAsync(*lists, len(copies), [self._in_order], [0], 1, self.handle))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        check(cu.cuMemsetD8Async(address, byte, nbytes, self.handle))

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.handle))

    def record_event(self) -> Event:
        event = next(self._ring)
        check(cu.cuEventRecord(event.handle, self.handle))
        return event

    def wait_event(self, event: Event) -> None:
        if isinstance(event, _CudaEvent):
            check(cu.cuStreamWaitEvent(self.handle, event.handle, 0))

    def bind_launch(self, launch: Launch, addresses: Mapping[str, int]) -> Call:
        return self._kernels[launch.kernel].bind(launch, addresses, self.handle)

    def _bind_cudnn(self, problem: ConvProblem, algorithm: str, addresses: Mapping[str, int]) -> Call:
        return self._cudnn.build(problem, algorithm).bind(addresses, int(self.handle))

    def capture(
        self, calls: Sequence[Call], warm_up: bool = True, after: Sequence[Sequence[int]] = ()
    ) -> CapturedGraph:
        with self._exclusive():
            # Libraries load their modules at the first launch, which must not happen under capture.
            for call in calls if warm_up else ():
                call()
            return CudaGraph(self.handle, calls, after)

    def time(self, call: Call, repeats: int, before: Call | None = None, warm_ups: int = 3) -> list[float]:
        with self._exclusive():
            return time_calls(self.handle, call, repeats, before, warm_ups)
