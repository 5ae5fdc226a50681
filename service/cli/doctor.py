"""`convserve doctor`: what is on this machine, and what to fix."""

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from gpu.device.discovery import count_gpus, open_gpu
from gpu.device.nvml import driver_version
from gpu.errors import NoDeviceError
from gpu.plan.l2.policy import obstacle
from service import __version__
from service.config.settings import Settings
from service.config.units import format_size

_PACKAGES = ("onnx", "onnxruntime", "cuda-bindings")
_LOCKED = {"triton": "3.6.", "nvidia-cudnn-cu13": "9.19.", "nvidia-cudnn-frontend": "1.28."}


@dataclass(frozen=True)
class Diagnostic:
    """One line of the report."""

    status: Literal["ok", "note", "fix"]
    subject: str
    text: str


def diagnose(settings: Settings) -> Iterator[Diagnostic]:
    """Checks the packages, the cache folder, the driver and each GPU."""
    yield Diagnostic("ok", "convserve", f"{__version__} on Python {platform.python_version()}")
    for package in (*_PACKAGES, *_LOCKED):
        yield _package(package)
    existing = next(
        path for path in (settings.cache_dir, *settings.cache_dir.absolute().parents) if path.exists()
    )
    if existing.is_dir() and os.access(existing, os.W_OK):
        yield Diagnostic("ok", "cache", str(settings.cache_dir))
    else:
        yield Diagnostic("fix", "cache", f"{settings.cache_dir} cannot be written; set --cache-dir")
    driver = driver_version()
    if driver:
        yield Diagnostic("ok", "driver", driver)
    try:
        count = count_gpus()
    except NoDeviceError as error:
        expected = driver or settings.device.startswith("cuda")
        yield Diagnostic("fix" if expected else "note", "GPU", f"{error}; --device auto serves on the CPU")
        return
    for index in range(count):
        yield from _gpu(index, settings)


def _package(name: str) -> Diagnostic:
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return Diagnostic("note", name, "not installed; only a GPU needs it")
    if not version.startswith(_LOCKED.get(name, "")):
        return Diagnostic("fix", name, f"{version} is untested; install {_LOCKED[name]}x")
    return Diagnostic("ok", name, version)


def _gpu(index: int, settings: Settings) -> Iterator[Diagnostic]:
    try:
        with open_gpu(index, settings.cache_dir) as gpu:
            name, l2 = gpu.name, gpu.l2
            capability = "compute capability {}.{}".format(*l2.capability)
            yield Diagnostic(
                "ok", name, f"{gpu.description}, {capability}, {format_size(gpu.free_bytes())} free"
            )
    except NoDeviceError as error:
        yield Diagnostic("fix", f"cuda:{index}", str(error))
        return
    if blocked := obstacle("auto", l2):
        yield Diagnostic(
            "note", f"{name} L2", f"{format_size(l2.cache_bytes)}; pinning does nothing: {blocked[1]}"
        )
        return
    limits = (
        f"{format_size(l2.cache_bytes)}; up to {format_size(l2.max_set_aside_bytes)} can be set aside "
        f"({format_size(l2.default_set_aside_bytes)} by default), "
        f"in windows of up to {format_size(l2.max_window_bytes)}"
    )
    yield Diagnostic("ok", f"{name} L2", limits)
