"""Pieces that several kernels share."""

from collections.abc import Callable
from typing import TypeVar

import triton
import triton.language as tl

_Function = TypeVar("_Function", bound=Callable[..., object])


def jit(function: _Function) -> _Function:
    """`triton.jit`, keeping the function's type."""
    compiled: _Function = triton.jit(function)
    return compiled


@jit
def activate(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        # ONNX's ReLU keeps NaN; tl.maximum drops it unless told otherwise.
        value = tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return value


@jit
def locate(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The image, row and column of a pixel, counted through the whole batch."""
    line = pixel // width
    image = line // height
    return image, line - image * height, pixel - line * width
