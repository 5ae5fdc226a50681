"""A 1×1 convolution from few channels to many, and the 1×1 convolution that may follow it."""

import triton.language as tl

from gpu.kernels.jit.common import (
    await_inputs,
    jit,
    locate,
    multiply_add,
    operand,
    prefetch,
    start_next,
    wait_for_product,
)
from gpu.kernels.jit.formula import epilogue
from gpu.kernels.jit.int8 import filter_order, in_channel_order, saturate, zero_sums


@jit
def expansion(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, vectors: tl.tensor, residual: tl.tensor, y: tl.tensor,
    shortcut_x: tl.tensor, shortcut_w: tl.tensor, shortcut_bias: tl.tensor,
    chained_w: tl.tensor, chained_bias: tl.tensor, chained_y: tl.tensor,
    scale: tl.tensor, shortcut_scale: tl.tensor, chained_scale: tl.tensor,
    ahead: tl.tensor, ahead_bytes: tl.tensor, numbers: tl.tensor, chained_numbers: tl.tensor,
    pixels: tl.tensor, span: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    shortcut_height: tl.tensor, shortcut_width: tl.tensor, shortcut_stride: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, SHORTCUT_C: tl.constexpr, CHAINED_K: tl.constexpr,
    STEPS: tl.constexpr, VECTORS: tl.constexpr, CHAINED_STEPS: tl.constexpr, MATH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_SHORTCUT: tl.constexpr,
    BLOCK_CHAINED: tl.constexpr, STAGES: tl.constexpr, ROUNDS_SHORTCUT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y[pixels, K] = x[pixels, C] · w[K, C]ᵀ, and chained_y[pixels, CHAINED_K] = y · chained_wᵀ.

    A program keeps its rows of x whole, so C must fit one block, and walks `span` of y's channels.
    Each piece of y feeds the second product while it is still in registers, so y is never read back;
    for that, `span` must be all of K. A shortcut with a scale of its own is the residual.
    """
    spans = tl.cdiv(K, span)
    pixel = tl.program_id(0) // spans * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    first = tl.program_id(0) % spans * (span // BLOCK_N)
    real = pixel < pixels
    prefetch(ahead, ahead_bytes, DEPENDENT)
    if shortcut_x is not None:
        image, row, column = locate(pixel, out_height, out_width)
        source = (image * shortcut_height + row * shortcut_stride) * shortcut_width + column * shortcut_stride
    await_inputs(DEPENDENT)
    rows = operand(_rows(x, pixel, real, C, BLOCK_C), MATH)
    if shortcut_x is not None:
        shortcut_rows = operand(_rows(shortcut_x, source, real, SHORTCUT_C, BLOCK_SHORTCUT), MATH)
    if chained_y is not None:
        chained_channel = tl.arange(0, BLOCK_CHAINED)[None, :]
        chained_filter = filter_order(BLOCK_CHAINED, chained_y)
        chained = zero_sums(BLOCK_M, BLOCK_CHAINED, w)

    for piece in tl.range(first, first + span // BLOCK_N, num_stages=STAGES):
        channels = piece * BLOCK_N + tl.arange(0, BLOCK_N)
        exists = (channels < K) | (K % BLOCK_N == 0)
        channel, wanted = channels[None, :], exists[None, :]
        own_filter = piece * BLOCK_N + filter_order(BLOCK_N, y)
        has_filter, zeros = (own_filter < K) | (K % BLOCK_N == 0), zero_sums(BLOCK_M, BLOCK_N, w)
        total = multiply_add(rows, _filters(w, own_filter, has_filter, C, BLOCK_C), zeros, MATH)
        added = None
        if shortcut_x is not None:
            filters = _filters(shortcut_w, own_filter, has_filter, SHORTCUT_C, BLOCK_SHORTCUT)
            if shortcut_scale is None:
                total = multiply_add(shortcut_rows, filters, total, MATH)
            else:
                added = in_channel_order(multiply_add(shortcut_rows, filters, zeros, MATH), y)
                added = _scaled(added, shortcut_scale, shortcut_bias, channel, wanted)
                if ROUNDS_SHORTCUT:
                    added = saturate(added)
        total = _scaled(in_channel_order(total, y), scale, bias, channel, wanted)
        if shortcut_x is not None and shortcut_scale is None:
            total += tl.load(shortcut_bias + channel, wanted, 0.0).to(tl.float32)
        if residual is not None:
            added = tl.load(residual + pixel * K + channel, real & wanted, 0.0)
        result = epilogue(total, added, vectors, numbers, y, channel, K, STEPS, VECTORS).to(
            y.dtype.element_ty
        )
        tl.store(y + pixel * K + channel, result, real & wanted)
        if chained_y is not None:
            if K % BLOCK_N != 0:
                result = tl.where(wanted, result, 0.0).to(result.dtype)  # infinity × 0 would be NaN
            at = chained_filter * K + channels[:, None]
            filters = tl.load(chained_w + at, exists[:, None] & (chained_filter < CHAINED_K), 0.0)
            chained = wait_for_product(multiply_add(operand(result, MATH), filters, chained, MATH))
    start_next(DEPENDENT)

    if chained_y is not None:
        chained = in_channel_order(chained, chained_y)
        chained = _scaled(chained, chained_scale, chained_bias, chained_channel, chained_channel < CHAINED_K)
        targets = chained_y + pixel * CHAINED_K + chained_channel
        chained = epilogue(
            chained, None, None, chained_numbers, chained_y, chained_channel, CHAINED_K, CHAINED_STEPS, 0
        )
        tl.store(targets, chained, real & (chained_channel < CHAINED_K))


@jit
def _scaled(
    total: tl.tensor, scale: tl.tensor, bias: tl.tensor, channel: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    sums = total.to(tl.float32)
    if scale is not None:
        sums *= tl.load(scale + channel, wanted, 0.0)
    return sums + tl.load(bias + channel, wanted, 0.0).to(tl.float32)


@jit
def _rows(x: tl.tensor, pixel: tl.tensor, real: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    along = tl.arange(0, BLOCK)[None, :]
    return tl.load(x + pixel * C + along, real & (along < C), 0.0)


@jit
def _filters(
    w: tl.tensor, channel: tl.tensor, wanted: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    along = tl.arange(0, BLOCK)[:, None]
    return tl.load(w + channel * C + along, wanted & (along < C), 0.0)
