"""Cumulative sums, in float32 or in int64."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, start_next


@jit
def cumsum(
    x: tl.tensor, y: tl.tensor, length: tl.tensor, columns: tl.tensor,
    EXCLUSIVE: tl.constexpr, REVERSE: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The running sum along the middle axis of a row-major [outer, length, columns]."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    across = tl.cdiv(columns, BLOCK_C)
    column = tl.program_id(0) % across * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    first, step = tl.program_id(0) // across * length * columns + column, columns
    if REVERSE:
        first, step = first + (length - 1) * columns, -columns
    carry = tl.zeros((1, BLOCK_C), tl.int64 if y.dtype.element_ty.is_int() else tl.float32)
    for start in range(0, length, BLOCK_L):
        at = start + tl.arange(0, BLOCK_L)[:, None]
        inside = (at < length) & (column < columns)
        value = tl.load(x + first + (at - EXCLUSIVE) * step, inside & (at >= EXCLUSIVE), 0).to(carry.dtype)
        tl.store(y + first + at * step, carry + tl.cumsum(value, 0), inside)
        carry += tl.sum(value, 0, keep_dims=True)
