"""From graph nodes to problems, with the tensors and weights that fill their roles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import numpy as np

from gpu.errors import ModelError
from gpu.graph import ir
from gpu.graph.ir import Array, Node, Tensor
from gpu.kernels import problems
from gpu.kernels.precision import Precision
from gpu.kernels.problems import Problem

_FLOAT16_PEAKS = (2.0**-10, 65504.0)


@dataclass(frozen=True)
class Weight:
    """A constant operand. `key` is the same in every bucket, and `values` is called once, to upload it."""

    key: str
    values: Callable[[], Array]


@dataclass(frozen=True)
class Task:
    """`nodes` names every graph node that it computes, and `convolutions` those of them that are one."""

    name: str
    op_type: str
    problem: Problem
    tensors: Mapping[str, Tensor]
    weights: Mapping[str, Weight]
    nodes: tuple[str, ...]
    convolutions: tuple[str, ...]


def lower(node: Node, precision: Precision) -> Task:
    op, x, y = node.op, node.inputs[0].shape, node.output.shape
    values: dict[str, Callable[[], Array]] = {}
    problem: Problem
    match op:
        case ir.Conv(_, window, epilogue):
            kept = _scale_to_keep(op) if precision is Precision.FP16 else None
            shape = (precision, x, y.c, window, epilogue.residual, epilogue.activation)
            problem = problems.ConvProblem(*shape, scaled=kept is not None)
            folded = epilogue.scale if kept is None else epilogue.scale / kept
            values["w"] = partial(_filters, node.name, op.weight, folded, x.c, precision)
            if kept is not None:
                values["scale"] = partial(_narrow, node.name, kept, Precision.FP32)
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
    convolutions = (node.name,) if isinstance(op, ir.Conv) else ()
    return Task(node.name, node.op_type, problem, tensors, weights, (node.name,), convolutions)


def _scale_to_keep(conv: ir.Conv) -> Array | None:
    """Where the folded weights would overflow float16 or be subnormal in it, each filter is stored with a
    peak of 1, and this scale is applied to its sums."""
    rows = conv.weight.reshape(len(conv.weight), -1)
    peaks = np.maximum(rows.max(1), -rows.min(1)) * np.abs(conv.epilogue.scale)
    peak = peaks.max()
    if not np.isfinite(peak) or peak == 0 or _FLOAT16_PEAKS[0] <= peak <= _FLOAT16_PEAKS[1]:
        return None
    return np.where(peaks > 0, peaks, 1)


def _filters(layer: str, weight: Array, scale: Array, in_channels: int, precision: Precision) -> Array:
    """The scale is folded in float64, before any rounding."""
    scaled = weight.transpose(0, 2, 3, 1) * scale[:, None, None, None]
    added = in_channels - scaled.shape[3]
    return _narrow(layer, np.pad(scaled, [(0, 0)] * 3 + [(0, added)]) if added else scaled, precision)


def _narrow(layer: str, values: Array, precision: Precision) -> Array:
    stored = precision.round_weights(values)
    if np.isinf(stored).any() and not np.isinf(values).any():
        raise ModelError(f"the weights of {layer!r} are too large for {precision}; use --precision tf32")
    return stored
