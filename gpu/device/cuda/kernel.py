"""Launching a compiled Triton kernel through the driver."""

import ctypes
from collections.abc import Mapping
from typing import Any

from gpu.device.compiler import Binary
from gpu.device.cuda.driver import check, cu, release
from gpu.device.streams import Call
from gpu.kernels.launch import Kernel, Launch

_DEFAULT_SHARED_BYTES = 48 * 1024


class LoadedKernel:
    """A cubin that is loaded into the context."""

    def __init__(self, kernel: Kernel, binary: Binary) -> None:
        self._binary = binary
        self._module = check(cu.cuModuleLoadData(binary.cubin))
        self._function = check(cu.cuModuleGetFunction(self._module, binary.entry.encode()))
        if binary.shared_bytes > _DEFAULT_SHARED_BYTES:
            attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(self._function, attribute, binary.shared_bytes))
        # Two kernels can overlap on a multiprocessor only if they divide its L1 and shared memory alike.
        if binary.dependent and not kernel.rereads:
            attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            check(cu.cuFuncSetAttribute(self._function, attribute, 100))

    def close(self) -> None:
        release(cu.cuModuleUnload(self._module))

    def bind(self, launch: Launch, addresses: Mapping[str, int], stream: Any) -> Call:
        sizes, names = dict(launch.sizes), self._binary.parameters
        # Triton appends two scratch pointers to every kernel's parameters; these kernels use neither.
        values = (*(sizes[name] if name in sizes else addresses[name] for name in names), 0, 0)
        types = (
            *(ctypes.c_int32 if name in sizes else ctypes.c_void_p for name in names),
            *[ctypes.c_void_p] * 2,
        )
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * launch.kernel.warps, 1, 1
        config.sharedMemBytes, config.hStream = self._binary.shared_bytes, stream
        if self._binary.dependent:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

        def call() -> None:
            check(cu.cuLaunchKernelEx(config, self._function, (values, types), 0))

        return call
