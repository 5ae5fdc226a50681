"""Finding a GPU and the libraries that it needs. This imports on a machine that has neither."""

import importlib.util
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpu.errors import DeviceError, NoDeviceError

if TYPE_CHECKING:
    from gpu.device.cuda.device import CudaDevice

_OLDEST_DRIVER = 13000
_INSTALL = 'install the gpu extra: pip install -c constraints.txt ".[gpu]"'


def count_gpus() -> int:
    """How many GPUs there are. Raises NoDeviceError if there is none."""
    try:
        from gpu.device.cuda.driver import check, cu
    except ImportError as error:
        raise NoDeviceError("CUDA is supported on Linux only") from error
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:
        raise NoDeviceError("no NVIDIA driver was found") from error
    except DeviceError as error:
        raise NoDeviceError(f"the NVIDIA driver offers no GPU: {error}") from error
    if (version := check(cu.cuDriverGetVersion())) < _OLDEST_DRIVER:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise NoDeviceError(
            f"the NVIDIA driver supports CUDA {found}; upgrade it to 580 or later for CUDA 13"
        )
    return int(check(cu.cuDeviceGetCount()))


def load_libraries() -> None:
    """Loads the CUDA libraries, which cuDNN's front end must find already loaded when it is imported."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for module in ("triton", "cudnn"):
        if importlib.util.find_spec(module) is None:
            raise NoDeviceError(f"the {module} package is missing; {_INSTALL}", "missing_libraries")
    for library in ("cudart", "nvrtc", "cublasLt", "cudnn"):
        try:
            load_nvidia_dynamic_lib(library)
        except (RuntimeError, OSError) as error:
            raise NoDeviceError(f"lib{library} cannot be loaded; {_INSTALL}", "missing_libraries") from error


def open_gpu(index: int, cache_dir: Path) -> "CudaDevice":
    if index >= (count := count_gpus()):
        raise NoDeviceError(f"there is no cuda:{index}; the last GPU is cuda:{count - 1}")
    load_libraries()
    from gpu.device.cuda.device import CudaDevice

    try:
        return CudaDevice(index, cache_dir, partial(open_gpu, index, cache_dir))
    except DeviceError as error:
        raise NoDeviceError(f"cuda:{index} cannot be used: {error}") from error
