"""An epilogue that no convolution could take."""

import triton.language as tl

from gpu.kernels.jit.common import activate, await_inputs, jit, start_next


@jit
def pointwise(
    x: tl.tensor, scale: tl.tensor, bias: tl.tensor, residual: tl.tensor, y: tl.tensor, pixels: tl.tensor,
    C: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y = activation(x * scale + bias + residual) over [pixels, C], in float32."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    pixel = (tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    at = pixel * C + channel
    real = (pixel < pixels) & (channel < C)
    value = tl.load(x + at, real).to(tl.float32) * tl.load(scale + channel, channel < C)
    value += tl.load(bias + channel, channel < C)
    if residual is not None:
        value += tl.load(residual + at, real).to(tl.float32)
    tl.store(y + at, activate(value, ACTIVATION), real)
