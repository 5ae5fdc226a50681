"""A deterministic scatter, in which each row of the output looks up its own updates."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, maximum, start_next
from gpu.kernels.jit.formula import widen
from gpu.kernels.jit.sort import count_before


@jit
def scatter(
    x: tl.tensor, updates: tl.tensor, keys: tl.tensor, indices: tl.tensor, y: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, count: tl.tensor, halvings: tl.tensor,
    KIND: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y = x[rows, columns], with row `indices[i]` of updates[count, columns] applied to row `keys[i]`.

    The keys are sorted, and the updates of one row are applied in their order.
    """
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    across = tl.cdiv(columns, BLOCK_C)
    row = tl.program_id(0) // across * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = tl.program_id(0) % across * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside, searched = (row < rows) & (column < columns), tl.where(row < rows, count, 0)
    first = count_before(keys, searched, row, False, halvings)
    end = count_before(keys, searched, row, True, halvings)
    if KIND == "none":
        first = tl.maximum(first, end - 1)
    value = widen(tl.load(x + row * columns + column, inside, 0))
    for step in range(tl.max(end - first)):
        applies = first + step < end
        source = tl.load(indices + first + step, applies, 0)
        update = widen(tl.load(updates + source * columns + column, applies & inside, 0))
        if KIND == "add":
            update += value
        elif KIND == "mul":
            update *= value
        elif KIND == "max":
            update = maximum(update, value)
        elif KIND == "min":
            update = tl.minimum(update, value, propagate_nan=tl.PropagateNan.ALL)
        value = tl.where(applies, update, value)
    tl.store(y + row * columns + column, value, inside)
