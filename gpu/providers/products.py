"""The provider of products of two computed tensors: MatMul and attention."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpu.graph.ir import Attention, MatMul
from gpu.kernels.launch import (
    Launch,
    arithmetic,
    block_for,
    ceil_div,
    listed,
    numbers,
)
from gpu.kernels.precision import Math
from gpu.kernels.problems import Problem, StridedProblem, View
from gpu.providers.interface import Candidate, Provider, Target
from gpu.providers.tiles import (
    TileAxis,
    add_layout,
    count,
    describe_strided,
    merged_axes,
)


class ProductProvider(Provider):
    def candidates(self, problem: Problem, target: Target) -> Iterable[Candidate]:
        match problem:
            case StridedProblem(MatMul()):
                yield Candidate.of(_matmul(problem), problem.math)
            case StridedProblem(Attention() as op):
                yield Candidate.of(_attention(problem, op), problem.math)


def _matmul(problem: StridedProblem) -> Launch:
    views = [view for _, view in problem.views]
    (*batch, rows, columns), block = views[-1].shape, 32 if problem.math is Math.FP32 else 64
    outer = merged_axes(views, range(len(batch)), -1, 1)
    sizes = listed("lengths", [axis.length for axis in outer])
    sizes |= {"rows": rows, "columns": columns, "depth": views[0].shape[-1]}
    constants = arithmetic(problem.math)
    constants |= {"TYPE": problem.math.dtype, "BLOCK": block, "BLOCK_K": 32}
    for index, (role, _) in enumerate(problem.views):
        constants[f"{role.upper()}_LAYOUT"] = _matrix_layout(f"{role}_strides", views, index, outer, sizes)
    grid = (count(outer) * ceil_div(rows, block) * ceil_div(columns, block),)
    return describe_strided(problem, "matmul", ".matmul.matmul", grid, sizes, constants)


def _attention(problem: StridedProblem, op: Attention) -> Launch:
    views = [view for _, view in problem.views]
    (*batch, queries, width), (depth, keys) = views[-1].shape, views[1].shape[-2:]
    outer = merged_axes(views, range(len(batch)), -1, 1)
    block_d, block_e = block_for(depth, 16, 128), block_for(width, 16, 128)
    largest = 32 if problem.math is Math.FP32 else 64
    block_m, block_n = block_for(queries, 16, largest), block_for(keys, 16, 128 // problem.math.itemsize)
    sizes = listed("lengths", [axis.length for axis in outer]) | {"queries": queries, "keys": keys}
    sizes |= numbers("numbers", op.formula)
    constants = arithmetic(problem.math)
    constants |= {"TYPE": problem.math.dtype, "D": depth, "E": width}
    constants |= {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_D": block_d, "BLOCK_E": block_e}
    layouts = []
    for index, (role, _) in enumerate(problem.views):
        if role.startswith("x."):
            layouts.append(_matrix_layout(f"strides{role[1:]}", views, index, outer, sizes, dense=False))
        else:
            constants[f"{role.upper()}_LAYOUT"] = _matrix_layout(
                f"{role}_strides", views, index, outer, sizes
            )
    constants |= {"LAYOUTS": tuple(layouts), "STEPS": op.formula.steps, "ZEROES_NAN": op.zeroes_nan}
    grid = (count(outer) * ceil_div(queries, block_m),)
    launch = describe_strided(problem, "attention", ".attention.attention", grid, sizes, constants)
    kernel = replace(launch.kernel, warps=4 if block_m == 64 else 2, stages=2 if keys > block_n else 1)
    return replace(launch, kernel=kernel)


def _matrix_layout(
    name: str,
    views: Sequence[View],
    index: int,
    outer: Sequence[TileAxis],
    sizes: dict[str, int],
    dense: bool = True,
) -> tuple[int, int, int, int]:
    view = views[index]
    own = [TileAxis(view.shape[axis], (view.strides[axis],) * len(views)) for axis in (-2, -1)]
    return add_layout(name, views, index, [*outer, *own], sizes, dense=dense)


PROVIDER = ProductProvider()
