"""The provider of the kernels that take any strides. `jit/strided.py` says what a layout is."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu.graph.ir import Map, MatMul, Softmax
from gpu.graph.tensors import VECTOR, Dims
from gpu.kernels.launch import (
    Chip,
    Constant,
    Launch,
    arithmetic,
    block_for,
    ceil_div,
    describe,
    listed,
    numbers,
)
from gpu.kernels.precision import Math
from gpu.kernels.problems import Operand, Problem, StridedProblem, View
from gpu.providers.interface import Candidate, Provider, Target

_TILE = 1024
_MAX_SPLITS = 64
_ANY_STRIDE = 2


class _Axis(NamedTuple):
    """An axis of the iteration space, with each operand's stride along it, y's last."""

    length: int
    strides: Dims


class StridedProvider(Provider):
    def candidates(self, problem: Problem, target: Target) -> Iterable[Candidate]:
        if isinstance(problem, StridedProblem) and (launch := _launch(problem, target)):
            yield Candidate.of(launch, problem.math)


def _launch(problem: StridedProblem, target: Target) -> Launch | None:
    match problem.op:
        case Softmax() as op:
            return _softmax(problem, op)
        case MatMul():
            return _matmul(problem)
        case Map(reduction=None) as op:
            return _elementwise(problem, op)
        case Map() as op:
            return _reduce(problem, op, target.chip, target.limits.workspace_bytes)
    return None


def _elementwise(problem: StridedProblem, op: Map) -> Launch:
    views = [view for _, view in problem.views]
    *outer, columns = _axes(views, range(len(views[-1].shape)), by=-1, min_axes=3)
    # An input that runs another way than y is transposed on the chip, in tiles that are wide both ways.
    crossing = [
        a
        for a in outer
        if any(s == 1 and abs(c) > 1 for s, c in zip(a.strides, columns.strides, strict=True))
    ]
    if crossing:
        rows = outer.pop(outer.index(crossing[-1]))
        block_c = block_for(columns.length, 1, 2 * _TILE // block_for(rows.length, 1, 32))
        block_r = 2 * _TILE // block_c
    else:
        block_c = block_for(columns.length, 1, _TILE)
        block_r = _TILE // block_c
        rows = _take_rows(outer, block_r)
    grid = (_count(outer) * ceil_div(rows.length, block_r) * ceil_div(columns.length, block_c),)
    sizes, constants = _tile(outer, rows, columns, block_r, block_c)
    _add_formula(op, views, [*outer, rows, columns], sizes, constants)
    constants["Y_LAYOUT"] = _layout("y_strides", views, -1, [*outer, rows, columns], sizes, dense=True)
    name = "elementwise" if op.formula.steps else "transpose" if crossing else "copy"
    return _describe(
        problem, name, ".elementwise.elementwise", grid, sizes, constants, rereads=bool(op.formula.fetched)
    )


def _reduce(problem: StridedProblem, op: Map, chip: Chip, workspace_bytes: int) -> Launch:
    views = [view for _, view in problem.views]
    lead = max(range(len(views) - 1), key=lambda index: sum(map(bool, views[index].strides)))
    kept = _axes(views, [a for a in range(len(views[-1].shape)) if a not in op.axes], lead, 2)
    *reduced, columns = _axes(views, op.axes, lead, 2)
    if kept[-1].strides[lead] == 1:
        rows = kept.pop()
        block_r = block_for(rows.length, 1, 64)
        block_c = 4 * _TILE // block_r if columns.length > 16 else 16
    else:
        block_c = _stepped(columns.length)
        block_r = _TILE // block_c
        rows = _take_rows(kept, block_r)
    tiles, iterations = (
        _count(kept) * ceil_div(rows.length, block_r),
        _count(reduced) * ceil_div(columns.length, block_c),
    )
    scratch = {"workspace": Operand((tiles, block_r, _MAX_SPLITS), "float32")}
    scratch["arrivals"] = Operand((tiles,), "int32")
    splits = 1
    if "float" in views[-1].dtype and iterations >= 8 and scratch["workspace"].nbytes <= workspace_bytes:
        splits = min(_MAX_SPLITS, iterations // 2, 4 * chip.multiprocessors // tiles)
    sizes, constants = _tile(kept, rows, columns, block_r, block_c)
    sizes |= listed("reduced_lengths", [axis.length for axis in reduced])
    sizes |= {"iterations": iterations, "count": _count([*reduced, columns])}
    _add_formula(op, views, [*kept, *reduced, rows, columns], sizes, constants)
    row_kind, *_ = _layout("y_strides", views, -1, [*kept, rows, columns], sizes, dense=True, unit=1)
    constants |= {"Y_LAYOUT": (row_kind, 0, 1, 0), "KIND": op.reduction, "MAX_SPLITS": _MAX_SPLITS}
    name, grid = f"reduce_{op.reduction}" + f"_split{splits}" * (splits > 1), (tiles, max(1, splits))
    return _describe(
        problem, name, ".elementwise.reduce", grid, sizes, constants, scratch if splits > 1 else {}
    )


def _softmax(problem: StridedProblem, op: Softmax) -> Launch:
    views = [view for _, view in problem.views]
    outer = _axes(views, [axis for axis in range(len(views[0].shape)) if axis != op.axis], 0, 2)
    [columns] = _axes(views, [op.axis], 0, 1)
    block_c = block_for(columns.length, 16, 2 * _TILE if columns.strides[0] == 1 else 128)
    block_r = 2 * _TILE // block_c
    rows = _take_rows(outer, block_r)
    sizes, constants = _tile(outer, rows, columns, block_r, block_c)
    for index, role in enumerate("xy"):
        layout = _layout(f"{role}_strides", views, index, [*outer, rows, columns], sizes, dense=True)
        constants[f"{role.upper()}_LAYOUT"] = layout
    constants |= {"LOG": op.log, "WHOLE": columns.length <= block_c}
    grid = (_count(outer) * ceil_div(rows.length, block_r),)
    return _describe(problem, "softmax", ".softmax.softmax", grid, sizes, constants)


def _matmul(problem: StridedProblem) -> Launch:
    views = [view for _, view in problem.views]
    (*batch, rows, columns), block = views[-1].shape, 32 if problem.math is Math.FP32 else 64
    outer = _axes(views, range(len(batch)), -1, 1)
    sizes = listed("lengths", [axis.length for axis in outer])
    sizes |= {"rows": rows, "columns": columns, "depth": views[0].shape[-1]}
    constants = arithmetic(problem.math)
    constants |= {"TYPE": problem.math.dtype, "BLOCK": block, "BLOCK_K": 32}
    for index, (role, view) in enumerate(problem.views):
        own = [_Axis(view.shape[axis], (view.strides[axis],) * len(views)) for axis in (-2, -1)]
        layout = _layout(f"{role}_strides", views, index, [*outer, *own], sizes, dense=True, unit=1)
        constants[f"{role.upper()}_LAYOUT"] = layout
    grid = (_count(outer) * ceil_div(rows, block) * ceil_div(columns, block),)
    return _describe(problem, "matmul", ".matmul.matmul", grid, sizes, constants)


def _axes(views: Sequence[View], among: Sequence[int], by: int, min_axes: int) -> list[_Axis]:
    """The axes from the slowest to the fastest of one view, merged where every view allows it."""
    shape = views[0].shape
    found = [_Axis(shape[a], tuple([view.strides[a] for view in views])) for a in among if shape[a] > 1]
    axes: list[_Axis] = []
    for axis in sorted(found, key=lambda axis: -abs(axis.strides[by]) or -math.inf):
        if axes and axes[-1].strides == tuple([stride * axis.length for stride in axis.strides]):
            axis = _Axis(axes.pop().length * axis.length, axis.strides)
        axes.append(axis)
    return [_Axis(1, (0,) * len(views)) for _ in range(min_axes - len(axes))] + axes


def _take_rows(axes: list[_Axis], block_r: int) -> _Axis:
    """Removes the fastest axis that fills half a tile, or else the longest."""
    return axes.pop(max(range(len(axes)), key=lambda index: (min(2 * axes[index].length, block_r), index)))


def _tile(
    outer: Sequence[_Axis], rows: _Axis, columns: _Axis, block_r: int, block_c: int
) -> tuple[dict[str, int], dict[str, Constant]]:
    row_unit, column_unit = (_unit(axis.length) if 1 in axis.strides else 1 for axis in (rows, columns))
    sizes = listed("lengths", [axis.length for axis in outer])
    sizes |= {"row_units": rows.length // row_unit, "column_units": columns.length // column_unit}
    return sizes, {"ROW_UNIT": row_unit, "COLUMN_UNIT": column_unit, "BLOCK_R": block_r, "BLOCK_C": block_c}


def _add_formula(
    op: Map,
    views: Sequence[View],
    axes: Sequence[_Axis],
    sizes: dict[str, int],
    constants: dict[str, Constant],
) -> None:
    fetched = op.formula.fetched
    layouts = [
        _layout(f"strides.{i}", views, i, axes, sizes, fetched.get(i, 0)) for i in range(len(views) - 1)
    ]
    sizes |= numbers("numbers", op.formula)
    constants |= {"STEPS": op.formula.steps, "LAYOUTS": tuple(layouts)}


def _layout(
    name: str, views: Sequence[View], index: int, axes: Sequence[_Axis], sizes: dict[str, int],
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


def _stepped(length: int) -> int:
    """A tile size from a short list, so that a new length seldom needs a new kernel."""
    return next((block for block in (16, 64, 256) if length <= block), _TILE)


def _count(axes: Sequence[_Axis]) -> int:
    return math.prod(axis.length for axis in axes)


def _describe(
    problem: StridedProblem, name: str, function: str, grid: Dims, sizes: dict[str, int],
    constants: dict[str, Constant], scratch: dict[str, Operand] | None = None, rereads: bool = False,
) -> Launch:  # fmt: skip
    operands = {role: Operand(view.shape, view.dtype) for role, view in problem.views} | (scratch or {})
    unaligned = tuple(role for role, view in problem.views if not view.aligned)
    return describe(name, function, grid, operands, sizes, constants, rereads=rereads, unaligned=unaligned)


PROVIDER = StridedProvider()
