"""Tasks: a typed graph's nodes as problems, with the tensors and weights that fill their roles."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, assert_never

from gpu.errors import InputError
from gpu.graph import ir
from gpu.graph.ir import Node, Shape
from gpu.graph.tensors import MAX_ELEMENTS, VECTOR, Tensor
from gpu.kernels import problems
from gpu.kernels.fusions import ComputedWeights, Gate, InputFormula, Interleave, OutputMean, Scale
from gpu.kernels.precision import DTYPES, Math
from gpu.kernels.problems import ConvProblem, ConvTypes, Pitches, Problem, kernel_groups
from gpu.plan.types import TypedGraph
from gpu.plan.weights import Weight, constant_weight, conv_weights, unfolded_scale


@dataclass(frozen=True)
class Task:
    """The work of one step, before it has a kernel or addresses.

    `main` is the node that it is named after. `nodes` names every graph node that it computes, and
    `convolutions` those of them that are one. A constant tensor's role is among the weights too.
    """

    main: Node
    problem: Problem
    tensors: Mapping[str, Tensor]
    weights: Mapping[str, Weight]
    nodes: tuple[str, ...]
    convolutions: tuple[str, ...] = ()


def build_tasks(typed: TypedGraph, memo: dict[object, Any]) -> list[Task]:
    """One task for each node. Raises InputError if a tensor is too large. `memo` is the model's."""
    if (largest := max((buffer.size for buffer in typed.dtypes), default=0)) > MAX_ELEMENTS:
        raise InputError(f"a tensor would have {largest:,} elements, and the most is {MAX_ELEMENTS:,}")
    return [_task(node, typed, memo) for node in typed.graph.nodes]


def _task(node: Node, typed: TypedGraph, memo: dict[object, Any]) -> Task:
    tensors, dtypes = {**node.reads, **node.writes}, typed.dtypes
    problem: Problem
    match op := node.op:
        case ir.Conv():
            return _convolution(node, op, typed, memo)
        case ir.Pool():
            x, y = tensors["x"], tensors["y"]
            shapes = Shape(*x.shape), Shape(*y.shape)
            problem = problems.PoolProblem(dtypes[x.buffer], *shapes, op, x.pitch or 0, y.pitch or 0)
        case ir.Pack():
            x, y = tensors["x"], tensors["y"]
            problem = problems.PackProblem(Shape(*x.shape), dtypes[x.buffer], dtypes[y.buffer])
        case (
            ir.Map()
            | ir.Softmax()
            | ir.MatMul()
            | ir.Attention()
            | ir.Sort()
            | ir.Scatter()
            | ir.CumSum()
            | ir.NonMaxSuppression()
            | ir.RoiAlign()
        ):
            views = tuple((role, _view(x, dtypes[x.buffer])) for role, x in tensors.items())
            problem = problems.StridedProblem(op, views, typed.math.get(node.name, Math.FP32))
        case ir.Transfer():
            x = tensors["x"] if tensors["y"].buffer.host else tensors["y"]
            algorithm: Literal["to_host", "to_device"] = "to_host" if x is tensors["x"] else "to_device"
            problem = problems.HostProblem(algorithm, nbytes=x.size * x.dtype.itemsize)
        case ir.Subgraph():
            problem = problems.HostProblem("subgraph", ir.DEPENDS_ON_DATA)
        case ir.Host():
            problem = problems.HostProblem("onnxruntime", op.reason)
        case _:
            assert_never(op)
    tensors = {role: x for role, x in tensors.items() if not x.buffer.host}
    weights = {
        role: constant_weight(node.name, x.buffer.values, dtypes[x.buffer])
        for role, x in tensors.items()
        if x.buffer.values is not None
    }
    return Task(node, problem, tensors, weights, (node.name,))


def _convolution(node: Node, op: ir.Conv, typed: TypedGraph, memo: dict[object, Any]) -> Task:
    tensors, math = {**node.reads, **node.writes}, typed.math[node.name]
    x, y, residual = tensors["x"], tensors["y"], tensors.get("residual")
    c, k = x.shape[1], y.shape[1]
    pitches = Pitches(x.pitch or 0, (residual.pitch or 0) if residual else k, y.pitch or 0)
    problem = ConvProblem(
        ConvTypes(math, typed.dtypes[x.buffer], math.dtype, typed.dtypes[y.buffer]),
        Shape(*x.shape),
        len(op.weight),
        op.window,
        residual is not None,
        op.epilogue.activation,
        kernel_groups(op, c),
        None if pitches == (c, k, k) else pitches,
    )
    if op.has_computed_weight:
        scale = None if (op.epilogue.scale == 1).all() else op.epilogue.scale
    else:
        scale = unfolded_scale(node.name, op, memo) if problem.types.w == "float16" else None
    fusions = {Scale(): scale is not None, Gate(): "gate" in tensors, OutputMean(): "mean_y" in tensors}
    fusions[ComputedWeights()] = op.has_computed_weight
    if op.prologue:
        fusions[InputFormula(op.prologue.formula)] = True
    if op.phases:
        fusions[Interleave(op.phases, *y.shape[2:])] = True
    if present := [fusion for fusion, is_present in fusions.items() if is_present]:
        problem = problem.fusing(*present)
    return Task(
        node, problem, tensors, conv_weights(node.name, op, problem, scale), (node.name,), (node.name,)
    )


def _view(x: Tensor, dtype: str) -> problems.View:
    return problems.View(x.shape, x.strides, dtype, x.offset * DTYPES[dtype].itemsize % (2 * VECTOR) == 0)
