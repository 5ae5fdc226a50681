"""Failures whose message is written for the user, and shown without a traceback."""

from typing import Literal


class UserError(Exception):
    """An error whose message says what was wrong and what to do about it."""


class ModelError(UserError):
    """The model cannot be run anywhere."""


class UnsupportedModelError(UserError):
    """The model may be valid, but the GPU path does not cover it."""

    def __init__(
        self, detail: str, reason: Literal["unsupported_operator", "dynamic_shape"] = "unsupported_operator"
    ) -> None:
        super().__init__(detail)
        self.reason = reason


class RejectedModelError(ModelError):
    """One model of a load cannot be served from the GPU, though the CPU may serve it."""

    def __init__(self, model: str, reason: Literal["failed_check", "failed_kernel"], detail: str) -> None:
        super().__init__(f"cannot load {model} on the GPU: {detail}")
        self.model, self.reason, self.detail = model, reason, detail


class NoDeviceError(UserError):
    """There is no GPU that can be used."""

    def __init__(self, detail: str, reason: Literal["no_gpu", "missing_libraries"] = "no_gpu") -> None:
        super().__init__(detail)
        self.reason = reason


class DeviceError(UserError):
    """A call to the driver or to cuDNN failed."""


class KernelError(DeviceError):
    """A kernel does not compile, or does not fit the device."""


class OutOfMemoryError(DeviceError):
    """The device is full, but still works."""


class InputError(UserError):
    """The model cannot take these tensors."""
