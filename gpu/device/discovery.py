"""Finding a GPU and the libraries that it needs. This imports on a machine that has neither."""

import ctypes
import importlib.util
import re
import threading
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import TYPE_CHECKING

from gpu.errors import DeviceError, NoDeviceError

if TYPE_CHECKING:
    from gpu.device.cuda.device import CudaDevice

_OLDEST_DRIVER = 13000
INSTALL_HINT = 'install the gpu extra: pip install -c constraints.txt ".[gpu]"'
_has_tried_to_open = threading.Event()


def start_driver(index: int) -> None:
    """Initialises the CUDA driver and a GPU's primary context on a thread, so that both overlap the caller's
    imports. `open_gpu` reports any failure. The context outlives that call only if it succeeds."""

    def hold_context() -> None:
        with suppress(OSError, AttributeError):
            cuda, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
            if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), index):
                return
            if not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device):
                _has_tried_to_open.wait()
                cuda.cuDevicePrimaryCtxRelease_v2(device)

    threading.Thread(target=hold_context, name="driver", daemon=True).start()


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
            raise NoDeviceError(f"the {module} package is missing; {INSTALL_HINT}", "missing_libraries")
    for library in ("cudart", "nvrtc", "cublasLt"):
        try:
            load_nvidia_dynamic_lib(library)
        except (RuntimeError, OSError) as error:
            raise NoDeviceError(
                f"lib{library} cannot be loaded; {INSTALL_HINT}", "missing_libraries"
            ) from error
    _load_cudnn()


def _load_cudnn() -> None:
    """Loads every part of the installed cuDNN package. cuDNN opens its parts by name, and would otherwise
    take those of another version from LD_LIBRARY_PATH."""
    try:
        files = distribution("nvidia-cudnn-cu13").files or []
        ours = {Path(file.locate()).resolve() for file in files if file.name.startswith("libcudnn")}
        # Each part needs only those before it.
        for path in sorted(ours, key=lambda path: ("graph" not in path.name, "ops" not in path.name)):
            ctypes.CDLL(str(path))
    except (PackageNotFoundError, OSError) as error:
        raise NoDeviceError(
            f"libcudnn cannot be loaded ({error}); {INSTALL_HINT}", "missing_libraries"
        ) from error
    mapped = re.findall(r"(/.*/libcudnn\w*\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    for other in sorted(set(map(Path, mapped)) - ours):
        raise NoDeviceError(
            f"{other} was loaded in place of the locked cuDNN; take it out of LD_PRELOAD and LD_LIBRARY_PATH",
            "missing_libraries",
        )


def open_gpu(index: int, cache_dir: Path) -> "CudaDevice":
    try:
        return _open(index, cache_dir)
    finally:
        _has_tried_to_open.set()


def _open(index: int, cache_dir: Path) -> "CudaDevice":
    if index >= (count := count_gpus()):
        raise NoDeviceError(f"there is no cuda:{index}; the last GPU is cuda:{count - 1}")
    load_libraries()
    from gpu.device.cuda.device import CudaDevice

    try:
        return CudaDevice(index, cache_dir, partial(open_gpu, index, cache_dir))
    except DeviceError as error:
        raise NoDeviceError(f"cuda:{index} cannot be used: {error}") from error
