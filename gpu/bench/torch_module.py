"""A graph rebuilt from PyTorch's operators, as someone who wrote the model in PyTorch would have it."""

from typing import Any, assert_never

import numpy as np
import torch
from torch.nn import functional

from gpu.graph import ir
from gpu.graph.ir import Array, Epilogue, Graph, Node, Window


class GraphModule(torch.nn.Module):  # type: ignore[misc]
    """BatchNorm is already folded here, which Inductor's freezing would otherwise do."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.layers = torch.nn.ModuleList(_layer(node) for node in graph.nodes)

    def forward(self, *inputs: Any) -> list[Any]:
        values = {port.tensor.id: value for port, value in zip(self.graph.inputs, inputs, strict=True)}
        for node, layer in zip(self.graph.nodes, self.layers, strict=True):
            value = layer(values[node.inputs[0].id].reshape(_dims(node)))
            if isinstance(node.op, ir.Conv | ir.Pointwise):
                if node.op.epilogue.residual:
                    value = value + values[node.inputs[1].id].reshape(value.shape)
                if node.op.epilogue.activation == "relu":
                    value = functional.relu(value)
            values[node.output.id] = value
        return [values[port.tensor.id].reshape(port.dims) for port in self.graph.outputs]


class _Affine(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, epilogue: Epilogue) -> None:
        super().__init__()
        self.scale, self.bias = (
            _parameter(values[:, None, None]) for values in (epilogue.scale, epilogue.bias)
        )

    def forward(self, x: Any) -> Any:
        return x * self.scale + self.bias


def _dims(node: Node) -> tuple[int, ...]:
    """The graph may have added zero channels to the input; PyTorch gets it without them."""
    n, _, h, w = node.inputs[0].shape
    return (n, -1) if _is_linear(node) else (n, -1, h, w)


def _is_linear(node: Node) -> bool:
    return node.op_type in ("Gemm", "MatMul")


def _layer(node: Node) -> Any:
    match op := node.op:
        case ir.Conv():
            return _convolution(node, op)
        case ir.Pointwise(epilogue):
            return _Affine(epilogue)
        case ir.Pool():
            return _pool(node, op)
        case ir.GlobalMean():
            return torch.nn.AdaptiveAvgPool2d(1)
        case ir.Softmax():
            return torch.nn.Softmax(1)
        case ir.Pack() | ir.Unpack():
            return torch.nn.Identity()
        case _:
            assert_never(op)


def _convolution(node: Node, op: ir.Conv) -> Any:
    weight, window = op.weight * op.epilogue.scale[:, None, None, None], op.window
    out_channels, in_channels = weight.shape[:2]
    even = window.pad_before == window.pad_after
    if _is_linear(node):
        layer, weight = torch.nn.Linear(in_channels, out_channels), weight[:, :, 0, 0]
    else:
        padding = window.pad_before if even else 0
        layer = torch.nn.Conv2d(
            in_channels, out_channels, window.size, window.stride, padding, window.dilation
        )
    layer.weight, layer.bias = _parameter(weight), _parameter(op.epilogue.bias)
    return layer if even else torch.nn.Sequential(_padding(window, 0.0), layer)


def _pool(node: Node, op: ir.Pool) -> Any:
    window, y = op.window, node.output.shape
    ceil_mode = window.output(node.inputs[0].shape, y.c) != y
    even = window.pad_before == window.pad_after
    padding = window.pad_before if even else 0
    if op.kind == "max":
        layer = torch.nn.MaxPool2d(window.size, window.stride, padding, window.dilation, ceil_mode=ceil_mode)
    else:
        layer = torch.nn.AvgPool2d(window.size, window.stride, padding, ceil_mode, op.kind == "padded_mean")
    return (
        layer if even else torch.nn.Sequential(_padding(window, -np.inf if op.kind == "max" else 0.0), layer)
    )


def _padding(window: Window, value: float) -> Any:
    (top, left), (bottom, right) = window.pad_before, window.pad_after
    return torch.nn.ConstantPad2d((left, right, top, bottom), value)


def _parameter(values: Array) -> Any:
    return torch.nn.Parameter(torch.from_numpy(values.astype(np.float32)), requires_grad=False)
