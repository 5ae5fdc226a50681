"""Attention with a running softmax, which never stores the scores."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, operand, start_next
from gpu.kernels.jit.formula import evaluate
from gpu.kernels.jit.strided import address, load_all, unravel


@jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, x: tl.tensor, y: tl.tensor, q_strides: tl.tensor,
    k_strides: tl.tensor, v_strides: tl.tensor, strides: tl.tensor, y_strides: tl.tensor, lengths: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, numbers: tl.tensor,
    Q_LAYOUT: tl.constexpr, K_LAYOUT: tl.constexpr, V_LAYOUT: tl.constexpr, LAYOUTS: tl.constexpr,
    Y_LAYOUT: tl.constexpr, STEPS: tl.constexpr, ZEROES_NAN: tl.constexpr, TYPE: tl.constexpr,
    MATH: tl.constexpr, D: tl.constexpr, E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_E: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y[…, queries, E] = softmax(formula(q[…, queries, D] · k[…, D, keys], x)) · v[…, keys, E], in TYPE."""
    down = tl.cdiv(queries, BLOCK_M)
    outer = unravel(tl.program_id(0) // down, lengths)
    row = tl.program_id(0) % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    depth, column = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_E)[None, :]
    # The lowest finite peak, so that a tile of nothing but -inf adds 0 and not NaN.
    peak, total = tl.full((BLOCK_M, 1), -3.4028234e38, tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    result = tl.zeros((BLOCK_M, BLOCK_E), tl.float32)
    await_inputs(DEPENDENT)
    own = _tile(q, q_strides, outer, row, depth[None, :], queries, D, Q_LAYOUT, TYPE, MATH)
    for start in range(0, keys, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        right = _tile(k, k_strides, outer, depth[:, None], key[None, :], D, keys, K_LAYOUT, TYPE, MATH)
        values = (tl.dot(own, right, input_precision=MATH),)
        if x is not None:
            values += load_all(x, strides, outer, row, key[None, :], queries, keys, LAYOUTS)
        scores = tl.where(key[None, :] < keys, evaluate(values, numbers, STEPS, False), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fade = _exp(scores - higher), _exp(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1, keep_dims=True)
        right = _tile(v, v_strides, outer, key[:, None], column, keys, E, V_LAYOUT, TYPE, MATH)
        result = tl.dot(operand(weights.to(right.dtype), MATH), right, result * fade, input_precision=MATH)
    start_next(DEPENDENT)
    result *= 1.0 / total
    if ZEROES_NAN:
        result = tl.where(total > 0, result, 0.0)
    targets, stored = address(y, y_strides, outer, row, column, queries, E, Y_LAYOUT)
    tl.store(targets, result, stored)


@jit
def _tile(
    x: tl.tensor, strides: tl.tensor, outer: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, LAYOUT: tl.constexpr, TYPE: tl.constexpr, MATH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = address(x, strides, outer, row, column, rows, columns, LAYOUT)
    return operand(tl.load(pointers, mask, 0.0).to(getattr(tl, TYPE)), MATH)


@jit
def _exp(a: tl.tensor) -> tl.tensor:
    return tl.exp2(a * 1.4426950408889634)
