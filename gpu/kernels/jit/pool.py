"""Pooling over NHWC tensors. Sums accumulate in float32."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, locate, maximum, start_next, within
from gpu.kernels.jit.formula import epilogue
from gpu.kernels.jit.int8 import to_float


@jit
def pool(
    x: tl.tensor, y: tl.tensor, zero_point: tl.tensor, numbers: tl.tensor, STEPS: tl.constexpr,
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    pad_h: tl.tensor, pad_w: tl.tensor, pad_bottom: tl.tensor, pad_right: tl.tensor,
    C: tl.constexpr, X_PITCH: tl.constexpr, Y_PITCH: tl.constexpr,
    KIND: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
    STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr, DILATION_H: tl.constexpr, DILATION_W: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, UNROLL: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The maximum or mean of each window. With ceil_mode a window may reach past the padding.

    An 8-bit x is counted from its `zero_point`. STEPS takes the result to y's scale.
    """
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    pixel = (tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    real = (pixel < pixels) & (channel < C)
    image, out_row, out_column = locate(pixel, out_height, out_width)
    NEUTRAL: tl.constexpr = float("-inf") if KIND == "max" else 0.0
    result = tl.full((BLOCK_P, BLOCK_C), NEUTRAL, tl.float32)
    count = tl.zeros((BLOCK_P, 1), tl.float32)
    for tap in tl.range(TAPS_H * TAPS_W, loop_unroll_factor=UNROLL):
        row = out_row * STRIDE_H - pad_h + tap // TAPS_W * DILATION_H
        column = out_column * STRIDE_W - pad_w + tap % TAPS_W * DILATION_W
        inside = within(row, height) & within(column, width)
        at = ((image * height + row) * width + column) * X_PITCH + channel
        if zero_point is None:
            value = tl.load(x + at, real & inside, NEUTRAL).to(tl.float32)
        else:
            # Triton fills a vector of 8-bit numbers wrongly from a negative constant.
            value = tl.where(inside, to_float(tl.load(x + at, real & inside, 0)) - zero_point, NEUTRAL)
        if KIND == "max":
            result = maximum(result, value)
        else:
            result += value
            if KIND == "padded_mean":
                inside = (row < height + pad_bottom) & (column < width + pad_right)
            count += inside.to(tl.float32)
    if KIND != "max":
        result /= tl.maximum(count, 1.0)
    if STEPS is not None:
        result = epilogue(result, None, None, numbers, y, None, None, STEPS, 0)
    tl.store(y + pixel * Y_PITCH + channel, result, real)
