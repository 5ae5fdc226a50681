"""Tasks: a typed graph's nodes as problems, with the tensors and weights that fill their roles."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, assert_never

from gpu.errors import InputError
from gpu.graph import ir
from gpu.graph.formula import COPY
from gpu.graph.ir import Node, Shape
from gpu.graph.tensors import MAX_ELEMENTS, VECTOR, Tensor
from gpu.kernels import problems
from gpu.kernels.fusions import ComputedWeights, Gate, InputFormula, Interleave, OutputMean, Scale
from gpu.kernels.launch import numbers
from gpu.kernels.precision import DTYPES, Math
from gpu.kernels.problems import ConvProblem, ConvTypes, Pitches, Problem, kernel_groups
from gpu.plan.int8_weights import int8_weights
from gpu.plan.requantize import requantize_epilogue
from gpu.plan.types import TypedGraph
from gpu.plan.weights import Weight, constant_weight, conv_weights, unfolded_scale


@dataclass(frozen=True)
class Task:
    """The work of one step, before it has a kernel or addresses.

    `main` is the node that it is named after. `nodes` names every graph node that it computes, and
    `convolutions` those of them that are one. A constant tensor's role is among the weights too.
    `sizes` are the launch's arguments that come from scales, for which the problem has placeholders.
    """

    main: Node
    problem: Problem
    tensors: Mapping[str, Tensor]
    weights: Mapping[str, Weight]
    nodes: tuple[str, ...]
    convolutions: tuple[str, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)


def build_tasks(typed: TypedGraph, memo: dict[object, Any]) -> list[Task]:
    """One task for each node. Raises InputError if a tensor is too large. `memo` is the model's."""
    if (largest := max((buffer.size for buffer in typed.dtypes), default=0)) > MAX_ELEMENTS:
        raise InputError(f"a tensor would have {largest:,} elements, and the most is {MAX_ELEMENTS:,}")
    return [_task(node, typed, memo) for node in typed.graph.nodes]


def _task(node: Node, typed: TypedGraph, memo: dict[object, Any]) -> Task:
    tensors, dtypes = {**node.reads, **node.writes}, typed.dtypes
    problem: Problem
    sizes: dict[str, int] = {}
    match op := node.op:
        case ir.Conv():
            return _convolution(node, op, typed, memo)
        case ir.Pool():
            x, y = tensors["x"], tensors["y"]
            shapes, pitches = (Shape(*x.shape), Shape(*y.shape)), (x.pitch or 0, y.pitch or 0)
            problem = problems.PoolProblem(
                dtypes[x.buffer], *shapes, op, *pitches, _requantization(x, y, typed)
            )
        case ir.Pack():
            x, y = tensors["x"], tensors["y"]
            rounding = requantize_epilogue(COPY, [], typed.quantization.get(y.buffer), has_scale=False)
            template = rounding.template if rounding.template.steps else None
            problem = problems.PackProblem(Shape(*x.shape), dtypes[x.buffer], dtypes[y.buffer], template)
            sizes = numbers("x_numbers", rounding.formula)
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
    return Task(node, problem, tensors, weights, (node.name,), sizes=sizes)


def _convolution(node: Node, op: ir.Conv, typed: TypedGraph, memo: dict[object, Any]) -> Task:
    tensors, math = {**node.reads, **node.writes}, typed.math[node.name]
    x, y, residual = tensors["x"], tensors["y"], tensors.get("residual")
    c, k = x.shape[1], y.shape[1]
    pitches = Pitches(x.pitch or 0, (residual.pitch or 0) if residual else k, y.pitch or 0)
    formula, stored = ir.as_formula(op.epilogue.activation, residual is not None), typed.quantization
    inputs = [None, *([stored.get(residual.buffer)] if residual else [])]
    epilogue = requantize_epilogue(formula, inputs, stored.get(y.buffer), has_scale=math is Math.INT8)
    problem = ConvProblem(
        _conv_types(op, math, *(typed.dtypes[each.buffer] for each in (x, y, residual or y))),
        Shape(*x.shape),
        len(op.weight),
        op.window,
        residual is not None,
        op.epilogue.activation
        if epilogue.template is formula
        else ir.as_activation(epilogue.template, bool(residual)),
        kernel_groups(op, c),
        None if pitches == (c, k, k) else pitches,
    )
    if math is Math.INT8:
        scale = None
    elif op.has_computed_weight:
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
    if math is Math.INT8:
        problem, weights = int8_weights(node.name, op, problem, stored[x.buffer], epilogue, memo)
    else:
        weights = conv_weights(node.name, op, problem, scale)
    sizes = {} if epilogue.template is formula else numbers("numbers", epilogue.formula)
    return Task(node, problem, tensors, weights, (node.name,), (node.name,), sizes)


def _conv_types(op: ir.Conv, math: Math, x: str, y: str, residual: str) -> ConvTypes:
    """A depthwise kernel multiplies floats, so its 8-bit weights are stored as those."""
    w = "float16" if math is Math.INT8 and op.is_depthwise else math.dtype
    return ConvTypes(math, x, w, y, "" if residual == y else residual)


def _requantization(x: Tensor, y: Tensor, typed: TypedGraph) -> problems.Requantization | None:
    source, target = typed.quantization.get(x.buffer), typed.quantization.get(y.buffer)
    if not (source or target):
        return None
    centred = source and source._replace(zero_point=0)
    formula = requantize_epilogue(COPY, [centred], target, has_scale=False).formula
    return problems.Requantization(
        source and source.zero_point, formula, typed.dtypes[y.buffer], source == target
    )


def _view(x: Tensor, dtype: str) -> problems.View:
    return problems.View(x.shape, x.strides, dtype, x.offset * DTYPES[dtype].itemsize % (2 * VECTOR) == 0)
