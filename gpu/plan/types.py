"""The pass that gives every operand its type, and inserts conversions where neighbours disagree."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpu.graph import ir
from gpu.graph.ir import Graph, Node, Shape
from gpu.graph.tensors import CHANNELS_LAST, Buffer, Tensor
from gpu.kernels.precision import Math, Precision
from gpu.kernels.problems import kernel_groups

# A layer with no more products in each sum than this counts as thin.
_THIN_DEPTH = 96


@dataclass(frozen=True)
class TypedGraph:
    """A graph, the type of each buffer on the device, and the arithmetic of each product by node name."""

    graph: Graph
    dtypes: Mapping[Buffer, str]
    math: Mapping[str, Math]


def assign_types(graph: Graph, precision: Precision, layers: Mapping[str, Precision]) -> TypedGraph:
    """Applies a precision to a graph. `layers` names the nodes that have another.

    What a convolution or a pool touches is as narrow as its precision, and so is a copy of that. Other
    floats stay float32, which keeps variances, softmax and decoded boxes clear of float16's limits.
    """
    is_mobile = any(isinstance(node.op, ir.Conv) and node.op.is_depthwise for node in graph.nodes)
    math = {
        node.name: _math(node, layers.get(node.name, precision), is_mobile)
        for node in graph.nodes
        if isinstance(node.op, ir.Conv | ir.Pool | ir.MatMul | ir.Attention)
    }
    required = {
        node.name: math[node.name].dtype for node in graph.nodes if isinstance(node.op, ir.Conv | ir.Pool)
    }
    dtypes = _storage(graph, required)
    nodes = [
        converted
        for node in graph.nodes
        for converted in (
            _with_conversions(node, required[node.name], dtypes) if node.name in required else [node]
        )
    ]
    return TypedGraph(graph.with_nodes(nodes), dtypes, math)


def _math(node: Node, precision: Precision, is_mobile: bool) -> Math:
    """A node's arithmetic. Under tf32, a mobile net's thin layers and gates get three products for one.

    Such a network passes all its signal through thin layers, whose few products do not average their
    rounding out, and through gates that scale whole channels. Neither is bound by arithmetic.
    """
    if precision is Precision.TF32 and is_mobile and isinstance(conv := node.op, ir.Conv):
        x = Shape(*node.reads["x"].shape)
        is_thin = conv.window.taps * x.c // kernel_groups(conv, x.c) <= _THIN_DEPTH
        if (is_thin or x.pixels == x.n) and not conv.is_depthwise:
            return Math.TF32X3
    return precision.math


def _storage(graph: Graph, required: Mapping[str, str]) -> dict[Buffer, str]:
    """Each buffer's type: the one that its writer requires, or else its first reader, or else float32."""
    chosen: dict[Buffer, str] = {}
    strict = [node for node in graph.nodes if node.name in required]
    for side in ("writes", "reads"):
        for node in strict:
            for x in getattr(node, side).values():
                chosen.setdefault(x.buffer, required[node.name])
    for buffer, writers in graph.writers().items():
        if not buffer.dtype and all(node.is_copy and node.reads["x.0"].buffer in chosen for node in writers):
            sources = {chosen[node.reads["x.0"].buffer] for node in writers}
            chosen.setdefault(buffer, "float32" if len(sources) > 1 else sources.pop())
    tensors = [
        *graph.inputs.values(),
        *(x for n in graph.nodes for x in (*n.reads.values(), *n.writes.values())),
    ]
    return {x.buffer: x.buffer.dtype or chosen.get(x.buffer, "float32") for x in tensors if not x.buffer.host}


def _with_conversions(node: Node, dtype: str, dtypes: dict[Buffer, str]) -> list[Node]:
    """A node that requires one type, between the copies that convert its operands. Adds their buffers."""
    reads, writes = dict(node.reads), dict(node.writes)
    before: list[Node] = []
    after: list[Node] = []
    for side, copies in ((reads, before), (writes, after)):
        for role, x in side.items():
            if dtypes[x.buffer] != dtype:
                side[role] = own = Tensor.dense(Buffer(x.size), x.shape, x.dtype, CHANNELS_LAST)
                dtypes[own.buffer] = dtype
                source, target = (x, own) if side is reads else (own, x)
                copies.append(
                    Node(f"{node.name}/cast_{role}", "Cast", ir.Map(), {"x.0": source}, {"y": target})
                )
    return [*before, node._replace(reads=reads, writes=writes), *after]
