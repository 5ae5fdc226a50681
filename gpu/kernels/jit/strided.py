"""Tiles of tensors with any strides.

A tile has rows and columns, and a program's other axes are outer ones. An operand's `strides` are those of
the outer axes, the rows and the columns, in multiples of its unit. An operand that is fetched also has the
strides, and then the lengths, of the axes that it is indexed along. Its LAYOUT is the kind of its row and
column strides (0, 1, or 2 for any other), its unit, and how many indices it takes. From these the compiler
knows which way a load runs, and how wide it may be.
"""

import triton.language as tl

from gpu.kernels.jit.common import jit
from gpu.kernels.jit.formula import widen


@jit
def unravel(index: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """The place along each axis, the first being the slowest."""
    places = ()
    for i in tl.static_range(len(lengths) - 1):
        length = lengths[len(lengths) - 1 - i]
        places = (index % length,) + places  # noqa: RUF005
        index //= length
    return (index,) + places  # noqa: RUF005


@jit
def address(
    pointer: tl.tensor, strides: tl.tensor, outer: tl.tensor, row: tl.tensor, column: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers and their mask, of length 1 along an axis on which the operand does not vary."""
    UNIT: tl.constexpr = LAYOUT[2]
    start = 0
    for i in tl.static_range(len(outer)):
        start += outer[i] * strides[i]
    pointers, mask = pointer + start * UNIT + tl.zeros((1, 1), tl.int32), tl.full((1, 1), 1, tl.int1)
    if LAYOUT[0] != 0:
        pointers += row if LAYOUT[0] == 1 else row * (strides[len(outer)] * UNIT)
        mask &= row < rows
    if LAYOUT[1] != 0:
        pointers += column if LAYOUT[1] == 1 else column * (strides[len(outer) + 1] * UNIT)
        mask &= column < columns
    return pointers, mask


@jit
def load_all(
    x: tl.tensor, strides: tl.tensor, outer: tl.tensor, row: tl.tensor, column: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, LAYOUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A formula's inputs. One that it fetches is left as its pointers, a mask, strides and lengths."""
    values = ()
    for i in tl.static_range(len(x)):
        values += (_load(x[i], strides[i], outer, row, column, rows, columns, LAYOUTS[i]),)
    return values


@jit
def _load(
    pointer: tl.tensor, strides: tl.tensor, outer: tl.tensor, row: tl.tensor, column: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = address(pointer, strides, outer, row, column, rows, columns, LAYOUT)
    if LAYOUT[3]:
        inside = (row < rows) & (column < columns)
        steps, lengths = (), ()
        INDICES: tl.constexpr = LAYOUT[3]
        for i in tl.static_range(INDICES):
            steps += (strides[len(outer) + 2 + i] * LAYOUT[2],)
            lengths += (strides[len(outer) + 2 + INDICES + i],)
        value = (pointers + tl.zeros(inside.shape, tl.int32), inside, steps, lengths)
    else:
        value = widen(tl.load(pointers, mask, 0))
    return value
