"""One GPU: its context, its streams, its memory and its kernels."""

import math
import threading
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from gpu.errors import DeviceError
from gpu.graph.tensors import Array
from gpu.kernels.launch import Chip, Kernel, Launch
from gpu.kernels.problems import ConvProblem
from gpu.plan.l2 import L2Facts
from gpu.plan.ranking import Engine
from gpu.progress import Progress
from gpu.runtime.compiler import Failure, compile_kernels
from gpu.runtime.cuda_graph import CudaGraph
from gpu.runtime.cuda_kernel import LoadedKernel
from gpu.runtime.cuda_memory import VirtualArena, check_allocation
from gpu.runtime.cuda_queue import CudaQueue
from gpu.runtime.cudnn_engines import Cudnn
from gpu.runtime.device import Call, Device, Growable, Opener
from gpu.runtime.discovery import open_gpu
from gpu.runtime.driver import check, cu, release
from gpu.runtime.nvjpeg import NvJpeg
from gpu.runtime.queues import Queues
from gpu.runtime.timing import time_calls

_SET_ASIDE = cu.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE


class CudaDevice(Device):
    """Open it with `discovery.open_gpu`."""

    def __init__(self, index: int, cache_dir: Path) -> None:
        super().__init__()
        self.name = f"cuda:{index}"
        self._index, self._cache_dir = index, cache_dir
        self._handle = check(cu.cuDeviceGet(index))
        self.description = check(cu.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        self.uuid = str(uuid.UUID(bytes=bytes(check(cu.cuDeviceGetUuid(self._handle)).bytes)))
        major, minor = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        if major < 8:
            raise DeviceError(f"{self.description} has compute capability {major}.{minor}; 8.0 is the oldest")
        shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.chip = Chip(10 * major + minor, self.attribute("MULTIPROCESSOR_COUNT"), shared_bytes)
        self._context = check(cu.cuDevicePrimaryCtxRetain(self._handle))
        self.make_current()
        self._all_queues = main, inbound, outbound, side = [CudaQueue() for _ in range(4)]
        self.queues = Queues(main, inbound, outbound)
        self._main_stream, self._inbound_stream, self._side_stream = main.stream, inbound.stream, side.stream
        self._thread_aside: int | None = None
        self.l2: L2Facts = L2Facts(
            capability=(major, minor),
            cache_bytes=self.attribute("L2_CACHE_SIZE"),
            max_set_aside_bytes=self.attribute("MAX_PERSISTING_L2_CACHE_SIZE"),
            default_set_aside_bytes=self._read_set_aside(),
            max_window_bytes=self.attribute("MAX_ACCESS_POLICY_WINDOW_SIZE"),
            mig=" MIG " in self.description,
            mps=bool(self.attribute("MPS_ENABLED")),
        )
        self._kernels: dict[Kernel, LoadedKernel] = {}
        self._cudnn = Cudnn(self, int(self.stream))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cudnn.close()
        for kernel in self._kernels.values():
            kernel.close()
        for queue in self._all_queues:
            queue.close()
        release(cu.cuDevicePrimaryCtxRelease(self._handle))

    @property
    def stream(self) -> Any:
        return self._side_stream if threading.get_ident() == self._thread_aside else self._main_stream

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.make_current()
        self._thread_aside = threading.get_ident()
        try:
            yield
            self.synchronize()
        finally:
            self._thread_aside = None

    def make_current(self) -> None:
        check(cu.cuCtxSetCurrent(self._context))

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self._handle)))

    def jpeg_decoder(self) -> closing[NvJpeg]:
        return closing(NvJpeg(int(self._inbound_stream)))

    def free_bytes(self) -> int:
        return int(check(cu.cuMemGetInfo())[0])

    @contextmanager
    def pinned(self, host: Array) -> Iterator[None]:
        with self.turn:
            check(cu.cuMemHostRegister(host.ctypes.data, host.nbytes, 0))
        try:
            yield
        finally:
            with self.turn:
                release(cu.cuCtxSynchronize())
                release(cu.cuMemHostUnregister(host.ctypes.data))

    def _reserve(self) -> AbstractContextManager[Growable]:
        return closing(VirtualArena(self._index))

    def _allocate(self, nbytes: int) -> int:
        return int(check_allocation(cu.cuMemAlloc(nbytes), nbytes))

    def _free(self, address: int) -> None:
        with self.turn:
            release(cu.cuStreamSynchronize(self.stream))
            release(cu.cuMemFree(address))

    def write(self, address: int, array: Array) -> None:
        check(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))

    def read(self, address: int, array: Array) -> None:
        check(cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        check(cu.cuMemcpyDtoDAsync(target, source, nbytes, self.stream))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        check(cu.cuMemsetD8Async(address, byte, nbytes, self.stream))

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.stream))

    def rank(self, problem: ConvProblem) -> Sequence[Engine]:
        return self._cudnn.rank(problem)

    def prepare(
        self, kernels: Collection[Kernel], progress: Progress, deadline: float = math.inf
    ) -> dict[Kernel, Failure]:
        missing = [kernel for kernel in kernels if kernel not in self._kernels]
        binaries, failures = compile_kernels(missing, self.chip.arch, self._cache_dir, progress, deadline)
        for kernel, binary in binaries.items():
            if binary.shared_bytes > self.chip.shared_bytes:
                failures[kernel] = "unsupported", f"needs {binary.shared_bytes} bytes of shared memory"
            else:
                self._kernels[kernel] = LoadedKernel(kernel, binary)
        return failures

    def _read_set_aside(self) -> int:
        status, nbytes = cu.cuCtxGetLimit(_SET_ASIDE)
        if status != cu.CUresult.CUDA_ERROR_UNSUPPORTED_LIMIT:
            self.set_aside_bytes = int(check((status, nbytes)))
        return self.set_aside_bytes

    def resize_set_aside(self, nbytes: int) -> int:
        check(cu.cuCtxSynchronize())
        check(cu.cuCtxResetPersistingL2Cache())
        check(cu.cuCtxSetLimit(_SET_ASIDE, nbytes))
        return self._read_set_aside()

    def opener(self) -> Opener:
        return partial(open_gpu, self._index, self._cache_dir)

    def library_versions(self) -> dict[str, str]:
        return self._cudnn.versions()

    def bind_launch(self, launch: Launch, addresses: Mapping[str, int]) -> Call:
        return self._kernels[launch.kernel].bind(launch, addresses, self.stream)

    def _bind_engine(self, problem: ConvProblem, algorithm: str, addresses: Mapping[str, int]) -> Call:
        return self._cudnn.build(problem, algorithm).bind(addresses)

    def record(self, calls: Sequence[Call]) -> CudaGraph:
        with self.turn:
            return CudaGraph(self._main_stream, self.stream, calls)

    def time(self, call: Call, repeats: int, before: Call | None = None, warm_ups: int = 3) -> list[float]:
        with self.turn:
            return time_calls(self.stream, call, repeats, before, warm_ups)
