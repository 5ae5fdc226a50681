"""A model rebuilt from PyTorch's operators, as someone who wrote it in PyTorch would have it."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.nn import functional

from gpu.bench.listing import ListedNode, Listing
from gpu.errors import UserError
from gpu.graph.tensors import Dims

# These take their inputs as they are, and have no attributes.
_PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs, "Add": operator.add, "Div": operator.truediv, "Erf": torch.erf, "Exp": torch.exp,
    "HardSwish": functional.hardswish, "Log": torch.log, "MatMul": torch.matmul, "Mish": functional.mish,
    "Mul": operator.mul, "Neg": torch.neg, "Pow": operator.pow, "Reciprocal": torch.reciprocal,
    "Relu": torch.relu, "Sigmoid": torch.sigmoid, "Softplus": functional.softplus, "Sqrt": torch.sqrt,
    "Sub": operator.sub, "Tanh": torch.tanh,
}  # fmt: skip
_REDUCTIONS = {
    "ReduceL2": functools.partial(torch.linalg.vector_norm, ord=2), "ReduceMax": torch.amax,
    "ReduceMean": torch.mean, "ReduceMin": torch.amin, "ReduceSum": torch.sum,
}  # fmt: skip


def rebuild_module(listing: Listing) -> Any:
    rebuilder = _Rebuilder(listing)
    for node in listing.nodes:
        result = rebuilder.apply(node)
        rebuilder.values.update(
            zip(node.outputs, result if isinstance(result, list) else [result], strict=False)
        )
        rebuilder.shapes.update(node.outputs)
    rebuilder.graph.output([rebuilder.tensor(name).node for name in listing.outputs])
    return fx.GraphModule(rebuilder.root, rebuilder.graph)


class _Rebuilder:
    def __init__(self, listing: Listing) -> None:
        self.root, self.graph, self._constants = torch.nn.Module(), fx.Graph(), listing.constants
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.values = {
            name: fx.Proxy(self.graph.placeholder(f"x{index}"), self._tracer)
            for index, name in enumerate(listing.inputs)
        }
        self.shapes: dict[str, Dims] = dict(listing.inputs)

    def tensor(self, name: str) -> Any:
        if name and name not in self.values:
            key, values = f"c{len(self.values)}", torch.from_numpy(np.array(self._constants[name]))
            self.root.register_parameter(key, torch.nn.Parameter(values, requires_grad=False))
            self.values[name] = fx.Proxy(self.graph.get_attr(key), self._tracer)
        return self.values[name] if name else None

    def apply(self, node: ListedNode) -> Any:
        names, get, shape = (
            [*node.inputs, "", "", "", ""],
            node.attributes.get,
            next(iter(node.outputs.values())),
        )
        if node.op_type in _PLAIN:
            return _PLAIN[node.op_type](*map(self._operand, node.inputs))
        x = self.tensor(names[0])
        match node.op_type:
            case "Conv" | "ConvTranspose" | "MaxPool" | "AveragePool":
                return self._windowed(node, x, shape)
            case "BatchNormalization":
                scale, bias, mean, variance = map(self.tensor, names[1:5])
                return functional.batch_norm(x, mean, variance, scale, bias, eps=get("epsilon", 1e-5))
            case "InstanceNormalization":
                scale, bias = map(self.tensor, names[1:3])
                return functional.instance_norm(x, weight=scale, bias=bias, eps=get("epsilon", 1e-5))
            case "LayerNormalization":
                scale, bias = map(self.tensor, names[1:3])
                return functional.layer_norm(x, shape[get("axis", -1) :], scale, bias, get("epsilon", 1e-5))
            case "Gemm" if (get("alpha", 1), get("beta", 1), get("transA", 0)) == (1, 1, 0):
                weight = self.tensor(names[1])
                return functional.linear(x, weight if get("transB") else weight.t(), self.tensor(names[2]))
            case "Clip":
                return torch.clamp(
                    x, get("min", self._operand(names[1])), get("max", self._operand(names[2]))
                )
            case "HardSigmoid":
                return torch.clamp(x * get("alpha", 0.2) + get("beta", 0.5), 0, 1)
            case "LeakyRelu":
                return functional.leaky_relu(x, get("alpha", 0.01))
            case "PRelu":
                return torch.where(x < 0, x * self._operand(names[1]), x)
            case "Gelu":
                return functional.gelu(x, approximate=get("approximate", "none"))
            case "Softmax":
                return torch.softmax(x, get("axis", -1))
            case "GlobalAveragePool":
                return x.mean(list(range(2, len(shape))), keepdim=True)
            case kind if kind in _REDUCTIONS:
                return _REDUCTIONS[kind](x, dim=self._list(names[1], get("axes")), keepdim=True).reshape(
                    shape
                )
            case "Identity" | "Dropout" | "Cast":
                return x
            case "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze":
                return x.reshape(shape)
            case "Expand":
                return x.expand(shape)
            case "Transpose":
                return x.permute(get("perm", list(range(len(shape)))[::-1]))
            case "Concat":
                return torch.cat(list(map(self.tensor, node.inputs)), get("axis"))
            case "Split":
                parts = x.split([dims[get("axis", 0)] for dims in node.outputs.values()], get("axis", 0))
                return [parts[index] for index in range(len(node.outputs))]
            case "Slice" if names[1]:
                starts, ends = self._list(names[1]), self._list(names[2])
                axes, steps = (
                    self._list(names[3], range(len(starts))),
                    self._list(names[4], [1] * len(starts)),
                )
                taken = {
                    a % len(shape): slice(*bounds)
                    for a, *bounds in zip(axes, starts, ends, steps, strict=True)
                }
                return x[tuple(taken.get(axis, slice(None)) for axis in range(len(shape)))]
            case "Gather" if self._constants[names[1]].ndim == 0:
                return x.select(get("axis", 0), self._constants[names[1]].item())
            case "Resize" if get("mode", "nearest") == "nearest":
                return functional.interpolate(x, shape[2:])
            case "Resize":
                corners = get("coordinate_transformation_mode") == "align_corners"
                return functional.interpolate(
                    x, shape[2:], mode="bi" * (len(shape) == 4) + get("mode", ""), align_corners=corners
                )
        raise UserError(f"--against torch cannot rebuild this model's {node.op_type} nodes")

    def _windowed(self, node: ListedNode, x: Any, shape: Dims) -> Any:
        get, rank = node.attributes.get, len(shape) - 2
        size = get("kernel_shape") or self._constants[node.inputs[1]].shape[2:]
        stride, dilation, pads = (
            get("strides", [1] * rank),
            get("dilations", [1] * rank),
            get("pads", [0] * 2 * rank),
        )
        if get("auto_pad", "NOTSET").startswith("SAME"):
            sides = zip(shape[2:], stride, size, dilation, self.shapes[node.inputs[0]][2:], strict=True)
            totals = [max(0, (out - 1) * s + (k - 1) * d + 1 - length) for out, s, k, d, length in sides]
            pads = [(total + (get("auto_pad") == "SAME_LOWER")) // 2 for total in totals]
            pads += [total - before for total, before in zip(totals, pads, strict=True)]
        padding = pads[:rank]
        if padding != pads[rank:] and node.op_type != "ConvTranspose":
            amounts = [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
            x, padding = (
                functional.pad(x, amounts, value=-math.inf if node.op_type == "MaxPool" else 0),
                [0] * rank,
            )
        ceil_mode, weights = bool(get("ceil_mode")), [self.tensor(name) for name in [*node.inputs, ""][1:3]]
        match node.op_type:
            case "Conv":
                return getattr(torch, f"conv{rank}d")(x, *weights, stride, padding, dilation, get("group", 1))
            case "ConvTranspose":
                more = (get("output_padding", 0), get("group", 1), dilation)
                return getattr(torch, f"conv_transpose{rank}d")(x, *weights, stride, padding, *more)
            case "MaxPool":
                return getattr(functional, f"max_pool{rank}d")(x, size, stride, padding, dilation, ceil_mode)
        return getattr(functional, f"avg_pool{rank}d")(
            x, size, stride, padding, ceil_mode, bool(get("count_include_pad"))
        )

    def _operand(self, name: str) -> Any:
        """An input as a tensor, or as a Python number if it is a scalar, as it was before the export."""
        is_scalar = name in self._constants and self._constants[name].ndim == 0
        return self._constants[name].item() if is_scalar else self.tensor(name)

    def _list(self, name: str, otherwise: Sequence[int] | None = None) -> Any:
        return self._constants[name].tolist() if name else otherwise
