"""Packing an image of few channels for a tensor-core convolution."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, start_next


@jit
def pack(
    x: tl.tensor,
    y: tl.tensor,
    plane: tl.tensor,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """[N, C, plane] to [N, plane, 4], with zeros in the added channels."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    blocks = tl.cdiv(plane, BLOCK)
    image = tl.program_id(0) // blocks
    pixel = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    channel = tl.arange(0, 4)[None, :]
    value = tl.load(x + (image * C + channel) * plane + pixel, (pixel < plane) & (channel < C), 0.0)
    tl.store(y + (image * plane + pixel) * 4 + channel, value.to(tl.float32), pixel < plane)
