"""A formula that has reductions along its rows, such as a layer norm."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, start_next
from gpu.kernels.jit.formula import apply_step, with_numbers
from gpu.kernels.jit.strided import address, load_all, unravel


@jit
def rowwise(
    x: tl.tensor, y: tl.tensor, strides: tl.tensor, y_strides: tl.tensor, lengths: tl.tensor,
    row_units: tl.tensor, column_units: tl.tensor, numbers: tl.tensor,
    STEPS: tl.constexpr, LAYOUTS: tl.constexpr, Y_LAYOUT: tl.constexpr, ROW_UNIT: tl.constexpr,
    COLUMN_UNIT: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y = formula(x). A tile has whole rows, so each input is read once."""
    rows, columns = row_units * ROW_UNIT, column_units * COLUMN_UNIT
    down = tl.cdiv(rows, BLOCK_R)
    outer = unravel(tl.program_id(0) // down, lengths)
    row = tl.program_id(0) % down * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = tl.arange(0, BLOCK_C)[None, :]
    targets, mask = address(y, y_strides, outer, row, column, rows, columns, Y_LAYOUT)
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    values = with_numbers(load_all(x, strides, outer, row, column, rows, columns, LAYOUTS), numbers)
    for i in tl.static_range(len(STEPS)):
        values += (_step(values, STEPS[i], column < columns, columns),)
    tl.store(targets, values[len(values) - 1].to(y.dtype.element_ty), mask)


@jit
def _step(values: tl.tensor, STEP: tl.constexpr, real: tl.tensor, columns: tl.tensor) -> tl.tensor:
    if STEP[0] == "row_max":
        a = tl.where(real, values[STEP[1]], float("-inf"))
        result = tl.max(a, 1, keep_dims=True) + tl.sum(tl.where(a == a, 0.0, a), 1, keep_dims=True)
    elif STEP[0] == "row_sum" or STEP[0] == "row_mean":
        result = tl.sum(tl.where(real, values[STEP[1]], 0.0), 1, keep_dims=True)
        if STEP[0] == "row_mean":
            result = tl.div_rn(result, tl.full(result.shape, columns, tl.float32))
    else:
        result = apply_step(values, STEP, False)
    return result
