"""A 1×1 convolution from few channels to many, and the 1×1 convolution that may follow it."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, locate, operand, prefetch, start_next, wait_for_product
from gpu.kernels.jit.formula import epilogue


@jit
def expansion(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, vectors: tl.tensor, residual: tl.tensor, y: tl.tensor,
    shortcut_x: tl.tensor, shortcut_w: tl.tensor, shortcut_bias: tl.tensor,
    chained_w: tl.tensor, chained_bias: tl.tensor, chained_y: tl.tensor,
    ahead: tl.tensor, ahead_bytes: tl.tensor, numbers: tl.tensor, chained_numbers: tl.tensor,
    pixels: tl.tensor, span: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    shortcut_height: tl.tensor, shortcut_width: tl.tensor, shortcut_stride: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, SHORTCUT_C: tl.constexpr, CHAINED_K: tl.constexpr,
    STEPS: tl.constexpr, VECTORS: tl.constexpr, CHAINED_STEPS: tl.constexpr, MATH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_SHORTCUT: tl.constexpr,
    BLOCK_CHAINED: tl.constexpr, STAGES: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y[pixels, K] = x[pixels, C] · w[K, C]ᵀ, and chained_y[pixels, CHAINED_K] = y · chained_wᵀ.

    A program keeps its rows of x whole, so C must fit one block, and walks `span` of y's channels.
    Each piece of y feeds the second product while it is still in registers, so y is never read back;
    for that, `span` must be all of K.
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
        chained = tl.zeros((BLOCK_M, BLOCK_CHAINED), tl.float32)

    for piece in tl.range(first, first + span // BLOCK_N, num_stages=STAGES):
        channels = piece * BLOCK_N + tl.arange(0, BLOCK_N)
        exists = (channels < K) | (K % BLOCK_N == 0)
        channel, wanted = channels[None, :], exists[None, :]
        total = tl.dot(rows, _filters(w, channel, wanted, C, BLOCK_C), input_precision=MATH)
        if shortcut_x is not None:
            filters = _filters(shortcut_w, channel, wanted, SHORTCUT_C, BLOCK_SHORTCUT)
            total = tl.dot(shortcut_rows, filters, total, input_precision=MATH)
            total += tl.load(shortcut_bias + channel, wanted, 0.0).to(tl.float32)
        total += tl.load(bias + channel, wanted, 0.0).to(tl.float32)
        added = None
        if residual is not None:
            added = tl.load(residual + pixel * K + channel, real & wanted, 0.0)
        result = epilogue(total, added, vectors, numbers, y, channel, K, STEPS, VECTORS).to(
            y.dtype.element_ty
        )
        tl.store(y + pixel * K + channel, result, real & wanted)
        if chained_y is not None:
            if K % BLOCK_N != 0:
                result = tl.where(wanted, result, 0.0).to(result.dtype)  # infinity × 0 would be NaN
            at = chained_channel * K + channels[:, None]
            filters = tl.load(chained_w + at, exists[:, None] & (chained_channel < CHAINED_K), 0.0)
            chained = wait_for_product(tl.dot(operand(result, MATH), filters, chained, input_precision=MATH))
    start_next(DEPENDENT)

    if chained_y is not None:
        chained += tl.load(chained_bias + chained_channel, chained_channel < CHAINED_K).to(tl.float32)
        targets = chained_y + pixel * CHAINED_K + chained_channel
        chained = epilogue(
            chained, None, None, chained_numbers, y, chained_channel, CHAINED_K, CHAINED_STEPS, 0
        )
        tl.store(targets, chained, real & (chained_channel < CHAINED_K))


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
