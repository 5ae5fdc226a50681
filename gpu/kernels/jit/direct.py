"""A 3×3 convolution that walks down the image, with no patches gathered."""

import triton.language as tl

from gpu.kernels.jit.common import (
    await_inputs,
    jit,
    multiply_add,
    operand,
    prefetch,
    start_next,
    wait_for_product,
    within,
)
from gpu.kernels.jit.formula import epilogue
from gpu.kernels.jit.int8 import filter_order, in_channel_order, load_padded, zero_sums


@jit
def direct(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, vectors: tl.tensor, residual: tl.tensor, y: tl.tensor,
    scale: tl.tensor, padding: tl.tensor, ahead: tl.tensor, ahead_bytes: tl.tensor, numbers: tl.tensor,
    images: tl.tensor, height: tl.tensor, width: tl.tensor, rows_each: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, X_PITCH: tl.constexpr, RESIDUAL_PITCH: tl.constexpr,
    Y_PITCH: tl.constexpr, ROTATE: tl.constexpr, STEPS: tl.constexpr, VECTORS: tl.constexpr,
    MATH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A 3×3 convolution of stride 1 and padding 1, over NHWC tensors of any size.

    The images lie side by side, and a program takes BLOCK_M columns of them and `rows_each` rows. Each
    input row, [BLOCK_M, C], is loaded once, and multiplied by all nine taps into the three
    output rows that it belongs to. If C fits one block, the taps stay in shared memory throughout.

    With ROTATE the row's left and right neighbours come from shifting it on the chip, which costs the
    tile's two edge columns and a blank one between images. Without, they are loaded from the cache.
    Outside the image, x is 0 or is read from `padding`.
    """
    EDGE: tl.constexpr = 1 if ROTATE else 0
    tiles_n, pitch = tl.cdiv(K, BLOCK_N), width + EDGE
    lane = tl.arange(0, BLOCK_M)[:, None]
    position = tl.program_id(0) // tiles_n * (BLOCK_M - 2 * EDGE) + lane - EDGE
    image, column = position // pitch, position % pitch
    real = (position >= 0) & (image < images) & (column < width)
    top = image * height * width + column
    channel = tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    own_filter = tl.program_id(0) % tiles_n * BLOCK_N + filter_order(BLOCK_N, y)
    stored = real & (lane >= EDGE) & (lane < BLOCK_M - EDGE) & (channel < K)
    first_row = tl.program_id(1) * rows_each
    shift = tl.load(bias + channel, channel < K).to(tl.float32)
    factor = None if scale is None else tl.load(scale + channel, channel < K)
    if C <= BLOCK_C:
        bank = _taps(w, own_filter, 0, C, K, BLOCK_C)

    prefetch(ahead, ahead_bytes, DEPENDENT)
    await_inputs(DEPENDENT)
    zeros = zero_sums(BLOCK_M, BLOCK_N, w)
    near, far = zeros, zeros
    for row in range(first_row - 1, tl.minimum(first_row + rows_each, height) + 1):
        pointers, inside = x + (top + row * width) * X_PITCH, real & within(row, height)
        done, near, far = near, far, zeros
        if C <= BLOCK_C:
            views = _views(pointers, inside, padding, column, width, 0, C, X_PITCH, ROTATE, MATH, BLOCK_C)
            done, near, far = _accumulate(views, bank, done, near, far, MATH)
        else:
            for start in range(0, C, BLOCK_C):
                views = _views(
                    pointers, inside, padding, column, width, start, C, X_PITCH, ROTATE, MATH, BLOCK_C
                )
                done, near, far = _accumulate(
                    views, _taps(w, own_filter, start, C, K, BLOCK_C), done, near, far, MATH
                )
        pixel, finished, added = top + (row - 1) * width, stored & (row > first_row), None
        if residual is not None:
            added = tl.load(residual + pixel * RESIDUAL_PITCH + channel, finished)
        sums = in_channel_order(done, y).to(tl.float32)
        if scale is not None:
            sums *= factor
        result = epilogue(sums + shift, added, vectors, numbers, y, channel, K, STEPS, VECTORS)
        tl.store(y + pixel * Y_PITCH + channel, result, finished)
    start_next(DEPENDENT)


@jit
def _views(
    pointers: tl.tensor, inside: tl.tensor, padding: tl.tensor, column: tl.tensor, width: tl.tensor,
    start: tl.tensor, C: tl.constexpr, PITCH: tl.constexpr, ROTATE: tl.constexpr, MATH: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The row as the left, middle and right taps see it."""
    along = start + tl.arange(0, BLOCK_C)[None, :]
    pointers, inside = pointers + along, inside & (along < C)
    middle = _row(pointers, inside, padding, MATH)
    if ROTATE:
        LANES: tl.constexpr = middle.shape[0]
        lane = tl.broadcast_to(tl.arange(0, LANES)[:, None], (LANES, BLOCK_C))
        left, right = (
            tl.gather(middle, (lane + LANES - 1) % LANES, 0),
            tl.gather(middle, (lane + 1) % LANES, 0),
        )
    else:
        left = _row(pointers - PITCH, inside & (column > 0), padding, MATH)
        right = _row(pointers + PITCH, inside & (column < width - 1), padding, MATH)
    return left, middle, right


@jit
def _row(pointers: tl.tensor, inside: tl.tensor, padding: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    return operand(load_padded(pointers, inside, padding), MATH)


@jit
def _taps(
    w: tl.tensor,
    channel: tl.tensor,
    start: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    along = start + tl.arange(0, BLOCK_C)[:, None]
    first, mask = w + channel * (9 * C) + along, (channel < K) & (along < C)
    return _three(first, mask, C), _three(first + 3 * C, mask, C), _three(first + 6 * C, mask, C)


@jit
def _three(first: tl.tensor, mask: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.load(first, mask, 0.0), tl.load(first + C, mask, 0.0), tl.load(first + 2 * C, mask, 0.0)


@jit
def _accumulate(
    views: tl.tensor, bank: tl.tensor, done: tl.tensor, near: tl.tensor, far: tl.tensor, MATH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    for tap in tl.static_range(3):
        near = multiply_add(views[tap], bank[1][tap], near, MATH)
        far = multiply_add(views[tap], bank[0][tap], far, MATH)
        done = multiply_add(views[tap], bank[2][tap], done, MATH)
    return wait_for_product(done), wait_for_product(near), wait_for_product(far)
