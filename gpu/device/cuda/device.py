"""One GPU: its context, its streams, its memory and its kernels."""

import math
import threading
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from gpu.device.architectures import SHARED_BYTES, usable_arch
from gpu.device.compiler import compile_for
from gpu.device.cuda.cudnn_engines import Cudnn
from gpu.device.cuda.driver import check, cu, release
from gpu.device.cuda.kernel import LoadedKernel
from gpu.device.cuda.memory import VirtualArena, VirtualRange, check_allocation
from gpu.device.cuda.nvjpeg import NvJpeg
from gpu.device.cuda.stream import CudaStream
from gpu.device.interface import AddressRange, Device, DeviceOpener, GrowableArena
from gpu.device.nvml import Monitor
from gpu.device.plain_arena import PlainArena
from gpu.device.streams import Stream
from gpu.errors import DeviceError
from gpu.graph.tensors import Array
from gpu.kernels.launch import Chip, Kernel
from gpu.kernels.problems import ConvProblem
from gpu.plan.l2.policy import L2Facts
from gpu.progress import Progress
from gpu.providers.interface import CudnnEngine, Failure

_SET_ASIDE = cu.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE


class CudaDevice(Device):
    """A GPU's primary context. Open it with `discovery.open_gpu`."""

    def __init__(self, index: int, cache_dir: Path, opener: DeviceOpener) -> None:
        super().__init__()
        self.name = f"cuda:{index}"
        self._index, self._cache_dir, self._opener = index, cache_dir, opener
        self._handle = check(cu.cuDeviceGet(index))
        self.description = check(cu.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        self.uuid = str(uuid.UUID(bytes=bytes(check(cu.cuDeviceGetUuid(self._handle)).bytes)))
        major, minor = divmod(arch := usable_arch(self.description, self._own_arch), 10)
        shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        if arch != self._own_arch:
            self.description += f" as sm_{arch}"
            shared_bytes = min(shared_bytes, SHARED_BYTES[arch])
        self.chip = Chip(arch, self.attribute("MULTIPROCESSOR_COUNT"), shared_bytes)
        self._context = check(cu.cuDevicePrimaryCtxRetain(self._handle))
        self.make_current()
        self.l2: L2Facts = L2Facts(
            capability=(major, minor),
            cache_bytes=self.attribute("L2_CACHE_SIZE"),
            max_set_aside_bytes=self.attribute("MAX_PERSISTING_L2_CACHE_SIZE"),
            default_set_aside_bytes=self._read_set_aside(),
            max_window_bytes=self.attribute("MAX_ACCESS_POLICY_WINDOW_SIZE"),
            mig=" MIG " in self.description,
            mps=bool(self.attribute("MPS_ENABLED")),
            has_virtual_memory=bool(self.attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED")),
        )
        self._kernels: dict[Kernel, LoadedKernel] = {}
        self._cudnn = Cudnn(self)
        # Keeps nvJPEG's slow start apart from captures and timings, while planning goes on.
        self._capture_lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cudnn.close()
        for kernel in self._kernels.values():
            kernel.close()
        release(cu.cuDevicePrimaryCtxRelease(self._handle))

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        with closing(CudaStream(self._exclusive, self._kernels, self._cudnn)) as stream:
            yield stream

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self.lock, self._capture_lock:
            yield

    def make_current(self) -> None:
        check(cu.cuCtxSetCurrent(self._context))

    def synchronize(self) -> None:
        with self.lock:
            check(cu.cuCtxSynchronize())

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self._handle)))

    @property
    def _own_arch(self) -> int:
        return 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")

    def jpeg_decoder(self, stream: Stream) -> closing[NvJpeg]:
        assert isinstance(stream, CudaStream)
        with self._capture_lock:
            return closing(NvJpeg(int(stream.handle)))

    def free_bytes(self) -> int:
        return int(check(cu.cuMemGetInfo())[0])

    def address_range(self, nbytes: int) -> AbstractContextManager[AddressRange]:
        return closing(VirtualRange(self._index, nbytes))

    def other_processes(self) -> int:
        return max(0, self._monitor.processes() - 1)

    @cached_property
    def _monitor(self) -> Monitor:
        return Monitor(self.uuid)

    @contextmanager
    def page_locked(self, host: Array) -> Iterator[None]:
        with self.lock:
            check(cu.cuMemHostRegister(host.ctypes.data, host.nbytes, 0))
        try:
            yield
        finally:
            with self.lock:
                release(cu.cuCtxSynchronize())
                release(cu.cuMemHostUnregister(host.ctypes.data))

    def _reserve(self) -> AbstractContextManager[GrowableArena]:
        return closing(VirtualArena(self._index)) if self.l2.has_virtual_memory else closing(PlainArena(self))

    def _allocate(self, nbytes: int) -> int:
        return int(check_allocation(cu.cuMemAlloc(nbytes), nbytes))

    def _free(self, address: int) -> None:
        with self.lock:
            release(cu.cuCtxSynchronize())
            release(cu.cuMemFree(address))

    def cudnn_engines(self, problem: ConvProblem) -> Sequence[CudnnEngine]:
        return self._cudnn.rank(problem)

    def prepare(
        self, kernels: Collection[Kernel], progress: Progress, deadline: float = math.inf
    ) -> dict[Kernel, Failure]:
        missing = [kernel for kernel in kernels if kernel not in self._kernels]
        binaries, failures = compile_for(
            self.chip, missing, self._cache_dir, progress, deadline, self._own_arch
        )
        for kernel, binary in binaries.items():
            try:
                self._kernels[kernel] = LoadedKernel(kernel, binary)
            except DeviceError as error:
                self.synchronize()
                failures[kernel] = "unsupported", str(error)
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

    def opener(self) -> DeviceOpener | None:
        if (
            self.attribute("COMPUTE_MODE") == cu.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS
            and not self.l2.mps
        ):
            return None
        return self._opener

    def library_versions(self) -> dict[str, str]:
        return self._cudnn.versions()
