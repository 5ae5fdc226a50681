"""A calibration as data, and what it makes of a float model: scales, and the layers that stay in fp16."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpu.graph.ir import Conv, Graph, Node, Pool
from gpu.graph.network import Network
from gpu.graph.tensors import VECTOR, Buffer, Quantization
from gpu.kernels.fusions import STEM_WINDOW
from gpu.kernels.precision import Precision
from gpu.kernels.problems import kernel_groups
from gpu.plan.int8_storage import has_int8_kernel, is_aligned, takes_int8
from gpu.plan.planner import ModelRequest

Method = Literal["minmax", "percentile", "entropy"]
# The layers that stay in INT8 may cause this relative error together, unless a tolerance is given.
DEFAULT_BUDGET = 0.1


@dataclass(frozen=True)
class Calibration:
    """Each tensor's range by its ONNX name, and the relative error in the outputs from each layer alone.

    `data` is a digest of the files, and `samples` counts the inputs in them.
    """

    method: Method
    data: str
    samples: int
    ranges: dict[str, tuple[float, float]]
    errors: dict[str, float]


def with_calibration(request: ModelRequest, calibration: Calibration) -> ModelRequest:
    """The request with its scales, and with fp16 for the layers that would be slower or lose too much."""
    request = with_ranges(request, calibration.ranges)
    groups = [
        group
        for group in input_groups(request.network).values()
        if request.layer_precisions.keys().isdisjoint(group)
    ]
    losses = sorted(
        (float(np.linalg.norm([calibration.errors.get(name, np.inf) for name in group])), group)
        for group in groups
    )
    within = np.sqrt(np.cumsum([loss**2 for loss, _ in losses])) <= (request.tolerance or DEFAULT_BUDGET)
    sensitive = [name for _, group in losses[int(within.sum()) :] for name in group]
    return request.with_layers(dict.fromkeys(sensitive, Precision.FP16), "sensitive")


def with_ranges(request: ModelRequest, ranges: Mapping[str, tuple[float, float]]) -> ModelRequest:
    """The request with its scales, and with fp16 for the layers that would be slower in INT8."""
    graphs = request.network.graphs.values()
    convolutions = {node.name: node for graph in graphs for node in graph.nodes if isinstance(node.op, Conv)}
    symmetric = {node.reads["x"].buffer.name for node in convolutions.values() if _wants_zero_padding(node)}
    scales = {name: _quantization(*bounds, name in symmetric) for name, bounds in ranges.items()}
    faster = {
        name for tensor, group in input_groups(request.network).items() if tensor in scales for name in group
    }
    slower = dict.fromkeys((name for name in convolutions if name not in faster), Precision.FP16)
    return replace(request, scales=scales).with_layers(slower, "slower")


def calibrated_tensors(network: Network) -> set[str]:
    """The tensors that some layer could read as 8 bits."""
    layers = (node for graph in network.graphs.values() for node in graph.nodes if has_int8_kernel(node))
    return {x.buffer.name for node in layers for x in node.reads.values()} - {""}


def input_groups(network: Network) -> dict[str, list[str]]:
    """The layers that are faster in INT8, by the tensor that they read. Those of one tensor go together,
    since a layer that needed it in another type would need a step to convert it."""
    graph = list(network.graphs.values())[-1]
    groups: dict[Buffer, list[str]] = defaultdict(list)
    for node in filter(_is_faster, graph.nodes):
        groups[node.reads["x"].buffer].append(node.name)
    refused = _refused_buffers(graph, {name for group in groups.values() for name in group})
    readers, accepted = graph.readers(), groups.keys() - refused
    # The 8-bit stem needs its pool's output in 8 bits too.
    for node in (node for node in graph.nodes if _is_faster(node) and node.reads["x"].shape[1] == 4):
        match readers[node.writes["y"].buffer]:
            case [Node(op=Pool("max"), writes={"y": y})] if y.buffer in accepted:
                continue
        refused.add(node.reads["x"].buffer)
    found: dict[str, list[str]] = defaultdict(list)
    for buffer in (buffer for buffer in groups if buffer.name and buffer not in refused):
        found[buffer.name] += groups[buffer]
    return found


def _refused_buffers(graph: Graph, layers: set[str]) -> set[Buffer]:
    return {
        x.buffer
        for node in graph.nodes
        for role, x in (*node.reads.items(), *node.writes.items())
        if not takes_int8(node, role, layers) or (isinstance(node.op, Conv) and not is_aligned(x))
    }


def _is_faster(node: Node) -> bool:
    """Whether a layer's channels fill wide loads, and it is more than a matter of latency."""
    if not (isinstance(op := node.op, Conv) and has_int8_kernel(node)):
        return False
    _, channels, height, width = node.reads["x"].shape
    if channels == 4:
        return op.window == STEM_WINDOW
    each = channels if op.is_depthwise else channels // kernel_groups(op, channels)
    return each % VECTOR == 0 and height * width > 1


def _wants_zero_padding(node: Node) -> bool:
    """Whether a layer's fastest kernels can pad with nothing but 0. cuDNN's are among those."""
    op, channels = node.op, node.reads["x"].shape[1]
    return isinstance(op, Conv) and op.groups == 1 and any(op.window.pad_before) and channels >= 256


def _quantization(low: float, high: float, is_symmetric: bool) -> Quantization:
    low, high = min(low, 0), max(high, 0)
    if is_symmetric or low == high:
        return Quantization(float(np.float32(max(-low, high) / 127)) or 1.0, 0)
    scale = float(np.float32((high - low) / 255))
    return Quantization(scale, -128 - round(low / scale))
