"""Tiles over tensors with any strides, as kernel arguments. `jit/strided.py` says what a layout is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpu.graph.ir import Map
from gpu.graph.tensors import VECTOR, Dims
from gpu.kernels.launch import (
    Constant,
    Launch,
    describe,
    listed,
    numbers,
)
from gpu.kernels.problems import Operand, StridedProblem, View

_ANY_STRIDE = 2


class TileAxis(NamedTuple):
    """An axis of the iteration space, with each operand's stride along it, y's last."""

    length: int
    strides: Dims


def merged_axes(views: Sequence[View], among: Sequence[int], by: int, min_axes: int) -> list[TileAxis]:
    """The axes from the slowest to the fastest of one view, merged where every view allows it."""
    shape = views[0].shape
    found = [TileAxis(shape[a], tuple([view.strides[a] for view in views])) for a in among if shape[a] > 1]
    axes: list[TileAxis] = []
    for axis in sorted(found, key=lambda axis: -abs(axis.strides[by]) or -math.inf):
        if axes and axes[-1].strides == tuple([stride * axis.length for stride in axis.strides]):
            axis = TileAxis(axes.pop().length * axis.length, axis.strides)
        axes.append(axis)
    return [TileAxis(1, (0,) * len(views)) for _ in range(min_axes - len(axes))] + axes


def take_rows(axes: list[TileAxis], block_r: int) -> TileAxis:
    """Removes the fastest axis that fills half a tile, or else the longest."""
    return axes.pop(max(range(len(axes)), key=lambda index: (min(2 * axes[index].length, block_r), index)))


def tile_arguments(
    outer: Sequence[TileAxis], rows: TileAxis, columns: TileAxis, block_r: int, block_c: int
) -> tuple[dict[str, int], dict[str, Constant]]:
    row_unit, column_unit = (_unit(axis.length) if 1 in axis.strides else 1 for axis in (rows, columns))
    sizes = listed("lengths", [axis.length for axis in outer])
    sizes |= {"row_units": rows.length // row_unit, "column_units": columns.length // column_unit}
    return sizes, {"ROW_UNIT": row_unit, "COLUMN_UNIT": column_unit, "BLOCK_R": block_r, "BLOCK_C": block_c}


def add_formula(
    op: Map,
    views: Sequence[View],
    axes: Sequence[TileAxis],
    sizes: dict[str, int],
    constants: dict[str, Constant],
) -> None:
    fetched = op.formula.fetched
    layouts = [
        add_layout(f"strides.{i}", views, i, axes, sizes, fetched.get(i, 0)) for i in range(len(views) - 1)
    ]
    sizes |= numbers("numbers", op.formula)
    constants |= {"STEPS": op.formula.steps, "LAYOUTS": tuple(layouts)}


def add_layout(
    name: str, views: Sequence[View], index: int, axes: Sequence[TileAxis], sizes: dict[str, int],
    indices: int = 0, dense: bool = False, unit: int = 0,
) -> tuple[int, int, int, int]:  # fmt: skip
    """Adds the operand's strides to `sizes`. A `dense` operand fills its tile even where it does not vary."""
    view, strides = views[index], [axis.strides[index] for axis in axes]
    row, column = (
        stride if stride == 1 or (stride == 0 and not dense) else _ANY_STRIDE for stride in strides[-2:]
    )
    strides += view.strides[len(view.shape) - indices :]
    if not unit:
        others = [s for i, s in enumerate(strides) if s != 1 or i not in (len(axes) - 2, len(axes) - 1)]
        lengths = [axis.length for axis, kind in zip(axes[-2:], (row, column), strict=True) if kind == 1]
        unit = _unit(*others, *lengths) if view.aligned and lengths else 1
    sizes |= listed(name, [*(stride // unit for stride in strides), *view.shape[len(view.shape) - indices :]])
    return row, column, unit, indices


def _unit(*multiples: int) -> int:
    """The widest load, in elements, that divides them all. Pairs are not worth a compilation."""
    unit = math.gcd(VECTOR, *multiples)
    return unit if unit > 2 else 1


def count(axes: Sequence[TileAxis]) -> int:
    return math.prod(axis.length for axis in axes)


def describe_strided(
    problem: StridedProblem, name: str, function: str, grid: Dims, sizes: dict[str, int],
    constants: dict[str, Constant], scratch: dict[str, Operand] | None = None, rereads: bool = False,
) -> Launch:  # fmt: skip
    operands = {role: Operand(view.shape, view.dtype) for role, view in problem.views} | (scratch or {})
    unaligned = tuple(role for role, view in problem.views if not view.aligned)
    return describe(name, function, grid, operands, sizes, constants, rereads=rereads, unaligned=unaligned)
