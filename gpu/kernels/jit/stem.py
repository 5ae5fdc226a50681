"""The opening of a ResNet in one kernel: conversion, a 7×7 convolution of stride 2, and a max-pool."""

import triton.language as tl

from gpu.kernels.jit.common import (
    await_inputs,
    jit,
    maximum,
    operand,
    prefetch,
    start_next,
    wait_for_product,
    within,
)
from gpu.kernels.jit.formula import epilogue


@jit
def stem(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, y: tl.tensor, ahead: tl.tensor, ahead_bytes: tl.tensor,
    height: tl.tensor, width_units: tl.tensor, rows_each: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, WIDTH_UNIT: tl.constexpr, STEPS: tl.constexpr, MATH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A ResNet stem, from NCHW with C ≤ 4 to the NHWC output of a 3×3 pool of stride 2 and padding 1.

    One input row is the matrix [BLOCK_M columns, 4 channels × 8 taps], the first tap unused so that
    loads are aligned; w is [7 rows, K, 4 × 8] to match. A program walks down its strip of the image and
    multiplies each row into the three or four output rows that it belongs to, so the convolution's
    output never leaves the registers. ReLU rises with its input, so it can come after the pool.
    """
    HALF: tl.constexpr = BLOCK_M // 2
    width = width_units * WIDTH_UNIT
    conv_height, conv_width = (height + 1) // 2, (width + 1) // 2
    out_height, out_width = (conv_height + 1) // 2, (conv_width + 1) // 2
    strips, bands = tl.cdiv(out_width, HALF - 1), tl.cdiv(out_height, rows_each)
    image = tl.program_id(0) // (strips * bands)
    first_row = tl.program_id(0) // strips % bands * rows_each
    # A strip's first pooled column is there only to lend its right-hand input to the second.
    first_column = tl.program_id(0) % strips * (HALF - 1) - 1
    channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]

    # A thread holds rows m and m + 8 of a tensor-core result, so those get neighbouring columns.
    lane = tl.arange(0, BLOCK_M)[:, None]
    conv_column = 2 * (first_column + lane // 16 * 8 + lane % 8) + lane // 8 % 2
    along = tl.arange(0, 32)
    plane, tap = (along // 8)[None, :], (along % 8)[None, :]
    column = (2 * conv_column - 4) + tap
    pointers = x + ((image * C + plane) * height * width + column)
    inside = (column >= 0) & (column < width) & (plane < C)
    filters = w + channel * 32 + along[:, None]
    bank = (
        tl.load(filters, channel < K, 0.0), tl.load(filters + 32 * K, channel < K, 0.0),
        tl.load(filters + 64 * K, channel < K, 0.0), tl.load(filters + 96 * K, channel < K, 0.0),
        tl.load(filters + 128 * K, channel < K, 0.0), tl.load(filters + 160 * K, channel < K, 0.0),
        tl.load(filters + 192 * K, channel < K, 0.0),
    )  # fmt: skip
    shift = tl.load(bias + channel, channel < K).to(tl.float32)
    place = tl.arange(0, HALF)[:, None]
    before = tl.broadcast_to(tl.maximum(place - 1, 0), (HALF, BLOCK_N))
    stored = (place > 0) & (first_column + place < out_width) & (channel < K)

    prefetch(ahead, ahead_bytes, DEPENDENT)
    await_inputs(DEPENDENT)
    zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    near, middle, far, above = zeros, zeros, zeros, zeros
    # Two more iterations ahead of the band fill the unfinished rows.
    for out_row in range(first_row - 2, tl.minimum(first_row + rows_each, out_height)):
        # All four loads are in flight before the first product needs one.
        rows = (
            _row(pointers, inside, 4 * out_row + 3, height, width),
            _row(pointers, inside, 4 * out_row + 4, height, width),
            _row(pointers, inside, 4 * out_row + 5, height, width),
            _row(pointers, inside, 4 * out_row + 6, height, width),
        )
        upper, near, middle, far = _two_rows(rows[0], rows[1], tap, bank, near, middle, far, MATH)
        upper = maximum(above, upper)
        lower, near, middle, far = _two_rows(rows[2], rows[3], tap, bank, near, middle, far, MATH)
        above = tl.where(within(2 * out_row + 1, conv_height), lower, float("-inf"))
        if out_row >= first_row:
            tallest = tl.where(within(conv_column, conv_width), maximum(upper, above), float("-inf"))
            tallest = (tallest + shift).to(y.dtype.element_ty)
            pairs = tl.permute(tl.reshape(tallest, (BLOCK_M // 16, 2, 8, BLOCK_N)), (0, 2, 3, 1))
            even, odd = tl.split(tl.reshape(pairs, (HALF, BLOCK_N, 2)))
            pooled = maximum(maximum(even, odd), tl.gather(odd, before, 0))
            pixel = (image * out_height + out_row) * out_width + first_column + place
            result = epilogue(pooled, None, None, None, y, channel, K, STEPS, 0)
            tl.store(y + pixel * K + channel, result, stored)
    start_next(DEPENDENT)


@jit
def _two_rows(
    first: tl.tensor, second: tl.tensor, tap: tl.tensor,
    bank: tl.tensor, near: tl.tensor, middle: tl.tensor, far: tl.tensor, MATH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds two input rows. Returns the output row that this finishes, and the three that are under way."""
    # The unused tap's weight is zero, but NaN × 0 is NaN.
    first = operand(tl.where(tap > 0, first, 0.0).to(bank[0].dtype), MATH)
    second = operand(tl.where(tap > 0, second, 0.0).to(bank[0].dtype), MATH)
    done = tl.dot(first, bank[6], near, input_precision=MATH)
    near = tl.dot(second, bank[5], tl.dot(first, bank[4], middle, input_precision=MATH), input_precision=MATH)
    middle = tl.dot(second, bank[3], tl.dot(first, bank[2], far, input_precision=MATH), input_precision=MATH)
    far = tl.dot(second, bank[1], tl.dot(first, bank[0], input_precision=MATH), input_precision=MATH)
    return done, wait_for_product(near), wait_for_product(middle), wait_for_product(far)


@jit
def _row(
    pointers: tl.tensor, inside: tl.tensor, row: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.load(pointers + row * width, inside & within(row, height), 0.0).to(tl.float32)
