"""A model's first convolution, straight from its own input."""

import triton.language as tl

from gpu.kernels.jit.common import (
    await_inputs,
    jit,
    locate,
    multiply_add,
    operand,
    prefetch,
    start_next,
    within,
)
from gpu.kernels.jit.formula import epilogue
from gpu.kernels.jit.int8 import filter_order, in_channel_order, zero_sums


@jit
def planar(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, vectors: tl.tensor, y: tl.tensor,
    scale: tl.tensor, ahead: tl.tensor, ahead_bytes: tl.tensor, numbers: tl.tensor, x_numbers: tl.tensor,
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    pad_h: tl.tensor, pad_w: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, Y_PITCH: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
    STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr, DILATION_H: tl.constexpr, DILATION_W: tl.constexpr,
    STEPS: tl.constexpr, VECTORS: tl.constexpr, MATH: tl.constexpr, X_STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y[pixels, K] = patches[pixels, C × taps] · wᵀ, from NCHW with C < 4 to NHWC; w is [K, taps, 4].

    The depth runs over channels and taps together, so three channels fill a tile that they alone would not.
    X_STEPS quantises x and its padding.
    """
    TAPS: tl.constexpr = TAPS_H * TAPS_W
    pixel = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    own_filter = tl.program_id(1) * BLOCK_N + filter_order(BLOCK_N, y)
    image, out_row, out_column = locate(pixel, out_height, out_width)
    top, left = out_row * STRIDE_H - pad_h, out_column * STRIDE_W - pad_w
    corner = (image * C * height + top) * width + left
    top = tl.where(pixel < pixels, top, height)
    total = zero_sums(BLOCK_M, BLOCK_N, w)
    shift = tl.load(bias + channel, channel < K).to(tl.float32)
    prefetch(ahead, ahead_bytes, DEPENDENT)
    await_inputs(DEPENDENT)
    for start in tl.static_range(0, C * TAPS, BLOCK_K):
        plane, tap = (start + tl.arange(0, BLOCK_K)) // TAPS, (start + tl.arange(0, BLOCK_K)) % TAPS
        at = (own_filter * TAPS + tap[:, None]) * 4 + plane[:, None]
        filters = tl.load(w + at, (own_filter < K) & (plane[:, None] < C), 0.0)
        plane, down, right = (
            plane[None, :],
            tap[None, :] // TAPS_W * DILATION_H,
            tap[None, :] % TAPS_W * DILATION_W,
        )
        inside = within(top + down, height) & within(left + right, width) & (plane < C)
        patches = tl.load(x + (corner + ((plane * height + down) * width + right)), inside, 0.0).to(
            tl.float32
        )
        if X_STEPS is not None:
            patches = epilogue(patches, None, None, x_numbers, w, None, None, X_STEPS, 0)
        total = multiply_add(operand(patches.to(filters.dtype), MATH), filters, total, MATH)
    start_next(DEPENDENT)
    sums = in_channel_order(total, y).to(tl.float32)
    if scale is not None:
        sums *= tl.load(scale + channel, channel < K)
    result = epilogue(sums + shift, None, vectors, numbers, y, channel, K, STEPS, VECTORS)
    tl.store(y + pixel * Y_PITCH + channel, result, (pixel < pixels) & (channel < K))
