"""The provider of the kernels that take any strides."""

from collections.abc import Iterable

from gpu.graph.ir import Map, Softmax
from gpu.kernels.launch import (
    Chip,
    Launch,
    block_for,
    ceil_div,
    listed,
)
from gpu.kernels.problems import Operand, Problem, StridedProblem
from gpu.providers.interface import Candidate, Provider, Target
from gpu.providers.tiles import (
    add_formula,
    add_layout,
    count,
    describe_strided,
    merged_axes,
    take_rows,
    tile_arguments,
)

_TILE = 1024
_MAX_SPLITS = 64


class StridedProvider(Provider):
    def candidates(self, problem: Problem, target: Target) -> Iterable[Candidate]:
        if isinstance(problem, StridedProblem) and (launch := _launch(problem, target)):
            yield Candidate.of(launch, problem.math)


def _launch(problem: StridedProblem, target: Target) -> Launch | None:
    match problem.op:
        case Softmax() as op:
            return _softmax(problem, op)
        case Map(reduction=None, axes=(axis,)) as op:
            return _rowwise(problem, op, axis)
        case Map(reduction=None) as op:
            return _elementwise(problem, op)
        case Map() as op:
            return _reduce(problem, op, target.chip, target.limits.workspace_bytes)
    return None


def _elementwise(problem: StridedProblem, op: Map) -> Launch:
    views = [view for _, view in problem.views]
    *outer, columns = merged_axes(views, range(len(views[-1].shape)), by=-1, min_axes=3)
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
        rows = take_rows(outer, block_r)
    grid = (count(outer) * ceil_div(rows.length, block_r) * ceil_div(columns.length, block_c),)
    sizes, constants = tile_arguments(outer, rows, columns, block_r, block_c)
    add_formula(op, views, [*outer, rows, columns], sizes, constants)
    constants["Y_LAYOUT"] = add_layout("y_strides", views, -1, [*outer, rows, columns], sizes, dense=True)
    name = "elementwise" if op.formula.steps else "transpose" if crossing else "copy"
    return describe_strided(
        problem, name, ".elementwise.elementwise", grid, sizes, constants, rereads=bool(op.formula.fetched)
    )


def _reduce(problem: StridedProblem, op: Map, chip: Chip, workspace_bytes: int) -> Launch:
    views = [view for _, view in problem.views]
    lead = max(range(len(views) - 1), key=lambda index: sum(map(bool, views[index].strides)))
    kept = merged_axes(views, [a for a in range(len(views[-1].shape)) if a not in op.axes], lead, 2)
    *reduced, columns = merged_axes(views, op.axes, lead, 2)
    if kept[-1].strides[lead] == 1:
        rows = kept.pop()
        block_r = block_for(rows.length, 1, 64)
        block_c = 4 * _TILE // block_r if columns.length > 16 else 16
    else:
        block_c = _stepped(columns.length)
        block_r = _TILE // block_c
        rows = take_rows(kept, block_r)
    tiles, iterations = (
        count(kept) * ceil_div(rows.length, block_r),
        count(reduced) * ceil_div(columns.length, block_c),
    )
    scratch = {"workspace": Operand((tiles, block_r, _MAX_SPLITS), "float32")}
    scratch["arrivals"] = Operand((tiles,), "int32")
    splits = 1
    if "float" in views[-1].dtype and iterations >= 8 and scratch["workspace"].nbytes <= workspace_bytes:
        splits = min(_MAX_SPLITS, iterations // 2, 4 * chip.multiprocessors // tiles)
    sizes, constants = tile_arguments(kept, rows, columns, block_r, block_c)
    sizes |= listed("reduced_lengths", [axis.length for axis in reduced])
    sizes |= {"iterations": iterations, "count": count([*reduced, columns])}
    add_formula(op, views, [*kept, *reduced, rows, columns], sizes, constants)
    row_kind, *_ = add_layout("y_strides", views, -1, [*kept, rows, columns], sizes, dense=True, unit=1)
    constants |= {"Y_LAYOUT": (row_kind, 0, 1, 0), "KIND": op.reduction, "MAX_SPLITS": _MAX_SPLITS}
    name, grid = f"reduce_{op.reduction}" + f"_split{splits}" * (splits > 1), (tiles, max(1, splits))
    return describe_strided(
        problem, name, ".elementwise.reduce", grid, sizes, constants, scratch if splits > 1 else {}
    )


def _rowwise(problem: StridedProblem, op: Map, axis: int) -> Launch:
    views = [view for _, view in problem.views]
    outer = merged_axes(views, [other for other in range(len(views[-1].shape)) if other != axis], -1, 2)
    [columns] = merged_axes(views, [axis], -1, 1)
    block_c = block_for(columns.length, 8, max(8, 2 * columns.length))
    block_r = max(1, (2 if count(outer) * block_c > 1 << 20 else 1) * _TILE // block_c)
    rows = take_rows(outer, block_r)
    sizes, constants = tile_arguments(outer, rows, columns, block_r, block_c)
    add_formula(op, views, [*outer, rows, columns], sizes, constants)
    constants["Y_LAYOUT"] = add_layout("y_strides", views, -1, [*outer, rows, columns], sizes, dense=True)
    grid = (count(outer) * ceil_div(rows.length, block_r),)
    return describe_strided(problem, "rowwise", ".rows.rowwise", grid, sizes, constants)


def _softmax(problem: StridedProblem, op: Softmax) -> Launch:
    views = [view for _, view in problem.views]
    outer = merged_axes(views, [axis for axis in range(len(views[0].shape)) if axis != op.axis], 0, 2)
    [columns] = merged_axes(views, [op.axis], 0, 1)
    block_c = block_for(columns.length, 16, 2 * _TILE if columns.strides[0] == 1 else 128)
    block_r = 2 * _TILE // block_c
    rows = take_rows(outer, block_r)
    sizes, constants = tile_arguments(outer, rows, columns, block_r, block_c)
    for index, role in enumerate("xy"):
        layout = add_layout(f"{role}_strides", views, index, [*outer, rows, columns], sizes, dense=True)
        constants[f"{role.upper()}_LAYOUT"] = layout
    constants |= {"LOG": op.log, "WHOLE": columns.length <= block_c}
    grid = (count(outer) * ceil_div(rows.length, block_r),)
    return describe_strided(problem, "softmax", ".softmax.softmax", grid, sizes, constants)


def _stepped(length: int) -> int:
    """A tile size from a short list, so that a new length seldom needs a new kernel."""
    return next((block for block in (16, 64, 256) if length <= block), _TILE)


PROVIDER = StridedProvider()
