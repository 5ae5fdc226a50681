"""A formula at each element, and its reduction. Sums accumulate in float32, or in int64."""

import triton.language as tl

from gpu.kernels.jit.common import arrives_last, await_inputs, jit, maximum, start_next
from gpu.kernels.jit.formula import evaluate
from gpu.kernels.jit.strided import address, load_all, unravel


@jit
def elementwise(
    x: tl.tensor, y: tl.tensor, strides: tl.tensor, y_strides: tl.tensor, lengths: tl.tensor,
    row_units: tl.tensor, column_units: tl.tensor, numbers: tl.tensor,
    STEPS: tl.constexpr, LAYOUTS: tl.constexpr, Y_LAYOUT: tl.constexpr, ROW_UNIT: tl.constexpr,
    COLUMN_UNIT: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y = formula(x). A tile's columns run along y's fastest axis, and its rows along an input's."""
    rows, columns = row_units * ROW_UNIT, column_units * COLUMN_UNIT
    across, down = tl.cdiv(columns, BLOCK_C), tl.cdiv(rows, BLOCK_R)
    line = tl.program_id(0) // across
    outer = unravel(line // down, lengths)
    row = line % down * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = tl.program_id(0) % across * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    targets, mask = address(y, y_strides, outer, row, column, rows, columns, Y_LAYOUT)
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    values = load_all(x, strides, outer, row, column, rows, columns, LAYOUTS)
    answer = evaluate(values, numbers, STEPS, y.dtype.element_ty.primitive_bitwidth == 16)
    tl.store(targets, answer.to(y.dtype.element_ty), mask)


@jit
def reduce(
    x: tl.tensor, y: tl.tensor, workspace: tl.tensor, arrivals: tl.tensor,
    strides: tl.tensor, y_strides: tl.tensor, lengths: tl.tensor, reduced_lengths: tl.tensor,
    row_units: tl.tensor, column_units: tl.tensor, iterations: tl.tensor, count: tl.tensor,
    numbers: tl.tensor,
    KIND: tl.constexpr, STEPS: tl.constexpr, LAYOUTS: tl.constexpr, Y_LAYOUT: tl.constexpr,
    ROW_UNIT: tl.constexpr, COLUMN_UNIT: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
    MAX_SPLITS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y = KIND of formula(x) over a tile's columns, `count` elements in all, a tile each iteration.

    The grid's second axis shares out the iterations, and the last program to arrive joins the parts in order.
    """
    rows, columns = row_units * ROW_UNIT, column_units * COLUMN_UNIT
    across, down = tl.cdiv(columns, BLOCK_C), tl.cdiv(rows, BLOCK_R)
    kept = unravel(tl.program_id(0) // down, lengths)
    lane = tl.arange(0, BLOCK_R)[:, None]
    row = tl.program_id(0) % down * BLOCK_R + lane
    INTEGER: tl.constexpr = KIND != "argmax" and y.dtype.element_ty.is_int()
    NEUTRAL: tl.constexpr = 0 if KIND == "sum" or KIND == "mean" else -(1 << 63) if INTEGER else float("-inf")
    SIGN: tl.constexpr = -1 if KIND == "min" else 1
    total = tl.full((BLOCK_R, BLOCK_C), NEUTRAL, tl.int64 if INTEGER else tl.float32)
    found = tl.zeros((BLOCK_R, BLOCK_C), tl.int32)
    split, splits = tl.program_id(1), tl.num_programs(1)
    await_inputs(DEPENDENT)
    for iteration in range(split * iterations // splits, (split + 1) * iterations // splits):
        column = iteration % across * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        outer = kept + unravel(iteration // across, reduced_lengths)
        values = load_all(x, strides, outer, row, column, rows, columns, LAYOUTS)
        value = SIGN * evaluate(values, numbers, STEPS, False).to(total.dtype)
        value = tl.where(column < columns, value, NEUTRAL)
        if KIND == "argmax":
            found, total = tl.where(value > total, column, found), tl.where(value > total, value, total)
        else:
            total = total + value if NEUTRAL == 0.0 else maximum(total, value)
    start_next(DEPENDENT)

    answer, finished = _across(total, NEUTRAL), True
    if workspace is not None:
        parts = workspace + (tl.program_id(0) * BLOCK_R + lane) * MAX_SPLITS
        tl.store(parts + split, answer, cache_modifier=".cg")
        finished = arrives_last(arrivals + tl.program_id(0), splits)
        every = tl.arange(0, MAX_SPLITS)[None, :]
        answer = _across(
            tl.load(parts + every, finished & (every < splits), NEUTRAL, cache_modifier=".cg"), NEUTRAL
        )
    if KIND == "argmax":
        answer = tl.min(tl.where(total == answer, found, columns), 1, keep_dims=True)
    elif KIND == "mean":
        answer = tl.div_rn(answer, tl.full(answer.shape, count, tl.float32))
    else:
        answer *= SIGN
    targets, mask = address(y, y_strides, kept, row, row, rows, rows, Y_LAYOUT)
    tl.store(targets, answer.to(y.dtype.element_ty), mask & finished)


@jit
def _across(values: tl.tensor, NEUTRAL: tl.constexpr) -> tl.tensor:
    if NEUTRAL == 0.0:
        answer = tl.sum(values, 1, keep_dims=True)
    elif values.dtype.is_int():
        answer = tl.max(values, 1, keep_dims=True)
    else:
        answer = tl.max(values, 1, keep_dims=True) + tl.sum(
            tl.where(values == values, 0.0, values), 1, keep_dims=True
        )
    return answer
