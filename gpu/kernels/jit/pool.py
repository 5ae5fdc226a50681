"""Pooling over NHWC tensors. Sums accumulate in float32."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, locate, maximum, start_next


@jit
def pool(
    x: tl.tensor, y: tl.tensor,
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    C: tl.constexpr, KIND: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
    STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr, DILATION_H: tl.constexpr, DILATION_W: tl.constexpr,
    PAD_H: tl.constexpr, PAD_W: tl.constexpr, PAD_BOTTOM: tl.constexpr, PAD_RIGHT: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The maximum or mean of each window. With ceil_mode a window may reach past the padding."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    pixel = (tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    real = (pixel < pixels) & (channel < C)
    image, out_row, out_column = locate(pixel, out_height, out_width)
    NEUTRAL: tl.constexpr = float("-inf") if KIND == "max" else 0.0
    result = tl.full((BLOCK_P, BLOCK_C), NEUTRAL, tl.float32)
    count = tl.zeros((BLOCK_P, 1), tl.float32)
    for tap in tl.range(TAPS_H * TAPS_W, loop_unroll_factor=9):
        row = out_row * STRIDE_H - PAD_H + tap // TAPS_W * DILATION_H
        column = out_column * STRIDE_W - PAD_W + tap % TAPS_W * DILATION_W
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        at = ((image * height + row) * width + column) * C + channel
        value = tl.load(x + at, real & inside, NEUTRAL).to(tl.float32)
        if KIND == "max":
            result = maximum(result, value)
        else:
            result += value
            if KIND == "padded_mean":
                inside = (row < height + PAD_BOTTOM) & (column < width + PAD_RIGHT)
            count += inside.to(tl.float32)
    if KIND != "max":
        result /= tl.maximum(count, 1.0)
    tl.store(y + pixel * C + channel, result, real)


@jit
def global_mean(
    x: tl.tensor,
    y: tl.tensor,
    plane: tl.tensor,
    C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """[N, plane, C] to [N, C]."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    image = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in range(0, plane, BLOCK_P):
        pixel = (start + tl.arange(0, BLOCK_P))[:, None]
        at = (image * plane + pixel) * C + channel[None, :]
        total += tl.load(x + at, (pixel < plane) & (channel[None, :] < C), 0.0).to(tl.float32)
    tl.store(y + image * C + channel, tl.sum(total, 0) / plane, channel < C)
