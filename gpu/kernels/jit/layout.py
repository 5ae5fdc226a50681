"""Packing an image of few channels for a tensor-core convolution."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, start_next
from gpu.kernels.jit.formula import epilogue


@jit
def pack(
    x: tl.tensor,
    y: tl.tensor,
    plane: tl.tensor,
    x_numbers: tl.tensor,
    X_STEPS: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """[N, C, plane] to [N, plane, 4], with zeros in the added channels. X_STEPS then quantises it."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    blocks = tl.cdiv(plane, BLOCK)
    image = tl.program_id(0) // blocks
    pixel = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    channel = tl.arange(0, 4)[None, :]
    value = tl.load(x + (image * C + channel) * plane + pixel, (pixel < plane) & (channel < C), 0.0)
    value = value.to(tl.float32)
    if X_STEPS is not None:
        value = epilogue(value, None, None, x_numbers, y, None, None, X_STEPS, 0)
    tl.store(y + (image * plane + pixel) * 4 + channel, value, pixel < plane)
