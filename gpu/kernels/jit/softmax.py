"""Softmax along any axis."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, start_next
from gpu.kernels.jit.strided import address, unravel


@jit
def softmax(
    x: tl.tensor, y: tl.tensor, x_strides: tl.tensor, y_strides: tl.tensor, lengths: tl.tensor,
    row_units: tl.tensor, column_units: tl.tensor,
    LOG: tl.constexpr, WHOLE: tl.constexpr, X_LAYOUT: tl.constexpr, Y_LAYOUT: tl.constexpr,
    ROW_UNIT: tl.constexpr, COLUMN_UNIT: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Softmax over the columns. Unless one tile has them WHOLE, a first pass finds their peak and sum."""
    rows, columns = row_units * ROW_UNIT, column_units * COLUMN_UNIT
    down = tl.cdiv(rows, BLOCK_R)
    outer = unravel(tl.program_id(0) // down, lengths)
    row = tl.program_id(0) % down * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    lane = tl.arange(0, BLOCK_C)[None, :]
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    # The lowest finite peak, so that a tile of nothing but -inf adds 0 and not NaN.
    peak, total = tl.full((BLOCK_R, 1), -3.4028234e38, tl.float32), tl.zeros((BLOCK_R, 1), tl.float32)
    for start in range(0, 0 if WHOLE else columns, BLOCK_C):
        value = _load(x, x_strides, outer, row, start + lane, rows, columns, X_LAYOUT)
        higher = tl.maximum(peak, tl.max(value, 1, keep_dims=True))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(value - higher), 1, keep_dims=True)
        peak = higher
    for start in range(0, BLOCK_C if WHOLE else columns, BLOCK_C):
        value = _load(x, x_strides, outer, row, start + lane, rows, columns, X_LAYOUT)
        if WHOLE:
            peak = tl.max(value, 1, keep_dims=True)
            total = tl.sum(tl.exp(value - peak), 1, keep_dims=True)
        targets, mask = address(y, y_strides, outer, row, start + lane, rows, columns, Y_LAYOUT)
        tl.store(targets, value - peak - tl.log(total) if LOG else tl.exp(value - peak) * (1.0 / total), mask)


@jit
def _load(
    x: tl.tensor, strides: tl.tensor, outer: tl.tensor, row: tl.tensor, column: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = address(x, strides, outer, row, column, rows, columns, LAYOUT)
    return tl.where((row >= 0) & (column < columns), tl.load(pointers, mask).to(tl.float32), float("-inf"))
