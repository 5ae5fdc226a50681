"""The opening of a ResNet in one kernel: conversion, a 7×7 convolution of stride 2, and a max-pool."""

import triton.language as tl

from gpu.kernels.jit.common import (
    await_inputs,
    jit,
    maximum,
    multiply_add,
    operand,
    prefetch,
    start_next,
    wait_for_product,
    within,
)
from gpu.kernels.jit.formula import epilogue
from gpu.kernels.jit.int8 import load_padded, zero_sums


@jit
def stem(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, y: tl.tensor, ahead: tl.tensor, ahead_bytes: tl.tensor,
    height: tl.tensor, width_units: tl.tensor, rows_each: tl.tensor, Y_PITCH: tl.constexpr,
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

    conv_column = _columns(first_column, BLOCK_M)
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
            pooled = _pool_columns((tallest + shift).to(y.dtype.element_ty))
            pixel = (image * out_height + out_row) * out_width + first_column + place
            result = epilogue(pooled, None, None, None, y, channel, K, STEPS, 0)
            tl.store(y + pixel * Y_PITCH + channel, result, stored)
    start_next(DEPENDENT)


@jit
def int8_stem(
    x: tl.tensor, w: tl.tensor, scale: tl.tensor, bias: tl.tensor, padding: tl.tensor, y: tl.tensor,
    ahead: tl.tensor, ahead_bytes: tl.tensor, numbers: tl.tensor, height: tl.tensor, half_width: tl.tensor,
    rows_each: tl.tensor, K: tl.constexpr, Y_PITCH: tl.constexpr, STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The convolution and the pool of `stem`, from 8-bit NHWC with four channels and an even width.

    Two input rows are the matrix [BLOCK_M columns, 2 rows × 8 taps × 4 channels], and w is [K, 8, 8, 4], with
    its first row and first tap zero. Five such matrices give two rows of the convolution. Its `scale` is
    positive, so that too can come after the pool.
    """
    HALF: tl.constexpr = BLOCK_M // 2
    LOWEST: tl.constexpr = -(1 << 30)
    conv_height = (height + 1) // 2
    out_height, out_width = (conv_height + 1) // 2, (half_width + 1) // 2
    strips, bands = tl.cdiv(out_width, HALF - 1), tl.cdiv(out_height, rows_each)
    image, first_row = tl.program_id(0) // (strips * bands), tl.program_id(0) // strips % bands * rows_each
    first_column = tl.program_id(0) % strips * (HALF - 1) - 1
    channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    conv_column, along = _columns(first_column, BLOCK_M), tl.arange(0, 64)
    down, across = (along // 32)[None, :], (along % 32)[None, :]
    pointers = x + (((image * height + down) * half_width + conv_column - 2) * 8 + across)
    inside = within(conv_column - 2 + (along // 8 % 4)[None, :], half_width)
    bank = ()
    for pair in tl.static_range(4):
        bank += (tl.load(w + channel * 256 + pair * 64 + along[:, None], channel < K, 0),)
    factor, shift = tl.load(scale + channel, channel < K), tl.load(bias + channel, channel < K)
    place = tl.arange(0, HALF)[:, None]
    stored = (place > 0) & (first_column + place < out_width) & (channel < K)

    prefetch(ahead, ahead_bytes, DEPENDENT)
    await_inputs(DEPENDENT)
    above = tl.full((BLOCK_M, BLOCK_N), LOWEST, tl.int32)
    # The iteration before the band gives its first row above.
    for out_row in range(tl.maximum(first_row - 1, 0), tl.minimum(first_row + rows_each, out_height)):
        upper, lower = zero_sums(BLOCK_M, BLOCK_N, w), zero_sums(BLOCK_M, BLOCK_N, w)
        for pair in tl.static_range(5):
            row = 4 * out_row - 4 + 2 * pair
            rows = load_padded(pointers + row * half_width * 8, inside & within(row + down, height), padding)
            if pair < 4:
                upper = multiply_add(rows, bank[pair], upper, "ieee")
            if pair > 0:
                lower = multiply_add(rows, bank[pair - 1], lower, "ieee")
        upper = tl.maximum(above, upper)
        above = lower
        if 2 * out_row + 1 < conv_height:
            upper = tl.maximum(upper, lower)
        pooled = _pool_columns(tl.where(within(conv_column, half_width), upper, LOWEST))
        result = epilogue(
            pooled.to(tl.float32) * factor + shift, None, None, numbers, y, channel, K, STEPS, 0
        )
        pixel = (image * out_height + out_row) * out_width + first_column + place
        tl.store(y + pixel * Y_PITCH + channel, result, stored & (out_row >= first_row))
    start_next(DEPENDENT)


@jit
def _columns(first_pooled: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The convolution's column for each row of a tile. A thread holds rows m and m + 8 of a tensor-core
    result, so those get neighbouring columns."""
    lane = tl.arange(0, BLOCK_M)[:, None]
    return 2 * (first_pooled + lane // 16 * 8 + lane % 8) + lane // 8 % 2


@jit
def _pool_columns(tile: tl.tensor) -> tl.tensor:
    """The maximum of each two of `_columns` and the one before them."""
    HALF: tl.constexpr = tile.shape[0] // 2
    BLOCK_N: tl.constexpr = tile.shape[1]
    pairs = tl.permute(tl.reshape(tile, (HALF // 8, 2, 8, BLOCK_N)), (0, 2, 3, 1))
    even, odd = tl.split(tl.reshape(pairs, (HALF, BLOCK_N, 2)))
    before = tl.broadcast_to(tl.maximum(tl.arange(0, HALF)[:, None] - 1, 0), (HALF, BLOCK_N))
    return maximum(maximum(even, odd), tl.gather(odd, before, 0))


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
