"""The CUDA driver, with its status codes turned into exceptions."""

from contextlib import suppress
from typing import Any

from cuda.bindings import driver as cu

from gpu.errors import DeviceError

__all__ = ["check", "cu", "release"]


def check(result: tuple[Any, ...]) -> Any:
    """The value or values that a driver call returned beside its status."""
    status, *values = result
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"CUDA error {int(status)} ({status.name})")
    return values[0] if len(values) == 1 else values


def release(result: tuple[Any, ...]) -> None:
    """Ignores the status of a call that frees something. After a fault all fail, hiding the first error."""
    with suppress(DeviceError):
        check(result)
