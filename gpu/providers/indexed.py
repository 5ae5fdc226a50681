"""The provider of the kernels whose addresses or loops depend on the data. Their operands are dense."""

from collections.abc import Iterable, Mapping

import numpy as np

from gpu.graph import ir
from gpu.graph.tensors import Dims
from gpu.kernels.launch import Constant, Launch, block_for, ceil_div, describe
from gpu.kernels.problems import Operand, Problem, StridedProblem
from gpu.providers.interface import Candidate, Provider, Target

_TILE = 1024

# A kernel's function, its grid, its sizes and its constants.
_Parts = tuple[str, Dims, dict[str, int], Mapping[str, Constant]]


class IndexedProvider(Provider):
    def candidates(self, problem: Problem, target: Target) -> Iterable[Candidate]:
        if isinstance(problem, StridedProblem) and isinstance(problem.op, ir.Indexed):
            yield Candidate.of(_launch(problem, problem.op), problem.math)


def _launch(problem: StridedProblem, op: ir.Indexed) -> Launch:
    shapes = {role: view.shape for role, view in problem.views}
    match op:
        case ir.Sort():
            parts = _merge_runs(op, shapes) if op.span else _sort_runs(op, shapes)
        case ir.Scatter():
            parts = _scatter(op, shapes)
        case ir.CumSum():
            parts = _cumsum(op, shapes)
        case ir.NonMaxSuppression():
            parts = _non_max_suppression(op, shapes)
        case ir.RoiAlign():
            x = dict(problem.views)["x"]
            parts = _roi_align(op, shapes, x.strides[3] or x.strides[2] or x.strides[0])
    function, grid, sizes, constants = parts
    operands = {role: Operand(view.shape, view.dtype) for role, view in problem.views}
    warps = 1 if isinstance(op, ir.RoiAlign) else 4
    name = function.rpartition(".")[2]
    return describe(name, function, grid, operands, sizes, constants, warps, rereads=True)


def _sort_runs(op: ir.Sort, shapes: Mapping[str, Dims]) -> _Parts:
    rows, runs, kept = shapes["y"]
    sizes = {"length": op.length, "runs": runs, "kept": kept}
    return ".sort.sort_runs", (rows * runs,), sizes, {"BLOCK": op.FIRST_SPAN}


def _merge_runs(op: ir.Sort, shapes: Mapping[str, Dims]) -> _Parts:
    (rows, runs, held), block = shapes["keys"], 32
    sizes = {"elements": rows * runs * held, "length": op.length, "span": op.span, "held": held}
    sizes |= {"kept": shapes["y"][2], "halvings": held.bit_length()}
    return ".sort.merge_runs", (ceil_div(sizes["elements"], block),), sizes, {"WAYS": op.WAYS, "BLOCK": block}


def _scatter(op: ir.Scatter, shapes: Mapping[str, Dims]) -> _Parts:
    (rows, columns), count = shapes["x"], shapes["updates"][0]
    block_c = block_for(columns, 1, 256)
    block_r = min(256, _TILE // block_c)
    grid = (ceil_div(rows, block_r) * ceil_div(columns, block_c),)
    sizes = {"rows": rows, "columns": columns, "count": count, "halvings": count.bit_length()}
    return ".scatter.scatter", grid, sizes, {"KIND": op.reduction, "BLOCK_R": block_r, "BLOCK_C": block_c}


def _cumsum(op: ir.CumSum, shapes: Mapping[str, Dims]) -> _Parts:
    outer, length, columns = shapes["x"]
    block_c = block_for(columns, 1, 32)
    constants = {"EXCLUSIVE": int(op.exclusive), "REVERSE": op.reverse}
    constants |= {"BLOCK_L": _TILE // block_c, "BLOCK_C": block_c}
    grid = (outer * ceil_div(columns, block_c),)
    return ".cumsum.cumsum", grid, {"length": length, "columns": columns}, constants


def _non_max_suppression(op: ir.NonMaxSuppression, shapes: Mapping[str, Dims]) -> _Parts:
    images, classes, kept = shapes["y"]
    sizes = {"length": shapes["boxes"][1], "classes": classes, "kept": kept}
    sizes["threshold_bits"] = int(np.float32(op.iou_threshold).view(np.int32))
    return ".detection.non_max_suppression", (images * classes,), sizes, {"BLOCK": 64}


def _roi_align(op: ir.RoiAlign, shapes: Mapping[str, Dims], pitch: int) -> _Parts:
    (count, channels, height, width), (regions, _, out_height, out_width) = shapes["x"], shapes["y"]
    block_c = block_for(channels, 32, 256)
    sizes = {"count": count, "channels": channels, "height": height, "width": width, "pitch": pitch}
    sizes |= {"out_height": out_height, "out_width": out_width, "samples": op.samples}
    grid = (regions * out_height * out_width, ceil_div(channels, block_c))
    return ".detection.roi_align", grid, sizes, {"MAX": op.is_max, "BLOCK_C": block_c}


PROVIDER = IndexedProvider()
