"""The product of two computed tensors, as in attention."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, operand, start_next
from gpu.kernels.jit.strided import address, unravel


@jit
def matmul(
    a: tl.tensor, b: tl.tensor, y: tl.tensor, a_strides: tl.tensor, b_strides: tl.tensor,
    y_strides: tl.tensor, lengths: tl.tensor, rows: tl.tensor, columns: tl.tensor, depth: tl.tensor,
    A_LAYOUT: tl.constexpr, B_LAYOUT: tl.constexpr, Y_LAYOUT: tl.constexpr, TYPE: tl.constexpr,
    MATH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """y[…, rows, columns] = a[…, rows, depth] · b[…, depth, columns], with any strides, in TYPE."""
    across, down = tl.cdiv(columns, BLOCK), tl.cdiv(rows, BLOCK)
    line = tl.program_id(0) // across
    outer = unravel(line // down, lengths)
    row = line % down * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    await_inputs(DEPENDENT)
    for start in range(0, depth, BLOCK_K):
        along = start + tl.arange(0, BLOCK_K)
        pointers, mask = address(a, a_strides, outer, row, along[None, :], rows, depth, A_LAYOUT)
        left = operand(tl.load(pointers, mask, 0.0).to(getattr(tl, TYPE)), MATH)
        pointers, mask = address(b, b_strides, outer, along[:, None], column, depth, columns, B_LAYOUT)
        right = operand(tl.load(pointers, mask, 0.0).to(getattr(tl, TYPE)), MATH)
        total = tl.dot(left, right, total, input_precision=MATH)
    start_next(DEPENDENT)
    targets, stored = address(y, y_strides, outer, row, column, rows, columns, Y_LAYOUT)
    tl.store(targets, total, stored)
