"""From graph nodes to problems, with the tensors and weights that fill their roles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never

import numpy as np

from gpu.errors import ModelError
from gpu.graph import ir
from gpu.graph.ir import Array, Node, Tensor
from gpu.kernels import problems
from gpu.kernels.precision import Precision
from gpu.kernels.problems import Problem


@dataclass(frozen=True)
class Weight:
    """A constant operand. `key` is the same in every bucket, and `values` is called once, to upload it."""

    key: str
    values: Callable[[], Array]


@dataclass(frozen=True)
class Task:
    name: str
    op_type: str
    problem: Problem
    tensors: Mapping[str, Tensor]
    weights: Mapping[str, Weight] = field(default_factory=dict)


def lower(node: Node, precision: Precision) -> Task:
    op, x, y = node.op, node.inputs[0].shape, node.output.shape
    values: dict[str, Callable[[], Array]] = {}
    problem: Problem
    match op:
        case ir.Conv(_, window, epilogue):
            problem = problems.ConvProblem(precision, x, y.c, window, epilogue.residual, epilogue.activation)
            values["w"] = partial(_filters, node.name, op, x.c, precision)
            values["bias"] = partial(_narrow, node.name, epilogue.bias, precision)
        case ir.Pointwise(epilogue):
            problem = problems.PointwiseProblem(precision, x, epilogue.residual, epilogue.activation)
            values["scale"] = partial(_narrow, node.name, epilogue.scale, Precision.FP32)
            values["bias"] = partial(_narrow, node.name, epilogue.bias, Precision.FP32)
        case ir.Pool():
            problem = problems.PoolProblem(precision, x, y, op)
        case ir.GlobalMean():
            problem = problems.GlobalMeanProblem(precision, x)
        case ir.Softmax():
            problem = problems.SoftmaxProblem(precision, x)
        case ir.Pack(dtype):
            problem = problems.LayoutProblem(precision, x, dtype, y.c, pack=True)
        case ir.Unpack(dtype):
            problem = problems.LayoutProblem(precision, y, dtype, x.c, pack=False)
        case _:
            assert_never(op)
    tensors = dict(zip(("x", "residual"), node.inputs, strict=False), y=node.output)
    weights = {role: Weight(f"{node.name}:{role}", make) for role, make in values.items()}
    return Task(node.name, node.op_type, problem, tensors, weights)


def _filters(layer: str, conv: ir.Conv, in_channels: int, precision: Precision) -> Array:
    """The scale is folded in float64, before any rounding."""
    scaled = conv.weight.transpose(0, 2, 3, 1) * conv.epilogue.scale[:, None, None, None]
    added = in_channels - scaled.shape[3]
    return _narrow(layer, np.pad(scaled, [(0, 0)] * 3 + [(0, added)]) if added else scaled, precision)


def _narrow(layer: str, values: Array, precision: Precision) -> Array:
    stored = precision.round_weights(values)
    if np.isinf(stored).any() and not np.isinf(values).any():
        raise ModelError(f"the weights of {layer!r} are too large for {precision}; use --precision tf32")
    return stored
