"""The pass that gives every operand its type, and inserts conversions where neighbours disagree."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from gpu.graph import ir
from gpu.graph.ir import Graph, Node, Shape
from gpu.graph.tensors import CHANNELS_LAST, Buffer, Quantization, Tensor
from gpu.kernels.precision import Math, Precision
from gpu.kernels.problems import kernel_groups
from gpu.plan import int8_storage
from gpu.plan.int8_storage import Scales
from gpu.plan.requantize import requantize_map

# A layer with no more products in each sum than this counts as thin.
_THIN_DEPTH = 96


@dataclass(frozen=True)
class TypedGraph:
    """A graph, the type of each buffer on the device, and the arithmetic of each product by node name.

    `quantization` says what each 8-bit buffer stands for. The formulas of `Map` nodes allow for it already.
    """

    graph: Graph
    dtypes: Mapping[Buffer, str]
    math: Mapping[str, Math]
    quantization: Mapping[Buffer, Quantization] = field(default_factory=dict)


def assign_types(
    graph: Graph, precision: Precision, layers: Mapping[str, Precision], scales: Scales | None = None
) -> TypedGraph:
    """Applies a precision to a graph. `layers` names the nodes that have another.

    What a convolution or a pool touches is as narrow as its precision, and so is a copy of that. Other
    floats stay float32, which keeps variances, softmax and decoded boxes clear of float16's limits.
    Under INT8, a convolution that is neither quantised in its file nor covered by `scales` runs in fp16.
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
    int8 = {
        node.name
        for node in graph.nodes
        if layers.get(node.name, precision) is Precision.INT8 and int8_storage.is_int8(node, scales or {})
    }
    stored = int8_storage.int8_buffers(graph, int8, scales or {}) if int8 else {}
    graph = int8_storage.without_rounding_before_pack(graph, stored) if int8 else graph
    dtypes = _storage(graph, required, stored)
    nodes = [
        _requantized(converted, stored)
        for node in graph.nodes
        for converted in _with_conversions(node, required.get(node.name), int8, dtypes, stored)
    ]
    return TypedGraph(graph.with_nodes(nodes), dtypes, math | dict.fromkeys(int8, Math.INT8), stored)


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


def _storage(graph: Graph, required: Mapping[str, str], int8: Collection[Buffer]) -> dict[Buffer, str]:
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
    chosen |= dict.fromkeys(int8, "int8")
    return {x.buffer: x.buffer.dtype or chosen.get(x.buffer, "float32") for x in tensors if not x.buffer.host}


def _with_conversions(
    node: Node,
    dtype: str | None,
    int8: Collection[str],
    dtypes: dict[Buffer, str],
    stored: dict[Buffer, Quantization],
) -> list[Node]:
    """A node between the copies that convert its operands to types that it takes. Adds their buffers.

    `dtype` is the type that it requires of its floats, if any.
    """
    reads, writes = dict(node.reads), dict(node.writes)
    before: list[Node] = []
    after: list[Node] = []
    # The stem's kernel pools floats, and does not round them.
    pools_floats = isinstance(node.op, ir.Pool) and node.op.kind == "max" and reads["x"].buffer not in stored
    for side, copies in ((reads, before), (writes, after)):
        for role, x in side.items():
            if x.buffer not in stored:
                wanted = dtype if dtype and dtypes[x.buffer] != dtype else None
            elif int8_storage.takes_int8(node, role, int8) and not pools_floats:
                wanted = "int8" if dtype and not int8_storage.is_aligned(x) else None
            else:
                wanted = dtype or "float32"
            if wanted:
                side[role] = own = _like(x, is_image=bool(dtype))
                dtypes[own.buffer] = wanted
                stored |= {own.buffer: stored[x.buffer]} if wanted == "int8" else {}
                source, target = (x, own) if side is reads else (own, x)
                source, target = _without_repeats(source), _without_repeats(target)
                copies.append(
                    Node(f"{node.name}/cast_{role}", "Cast", ir.Map(), {"x.0": source}, {"y": target})
                )
    return [*before, node._replace(reads=reads, writes=writes), *after]


def _like(x: Tensor, is_image: bool) -> Tensor:
    """A tensor of x's shape in a new buffer, in NHWC or else in x's order. It repeats what x repeats."""
    once = _without_repeats(x)
    own = Tensor.dense(Buffer(once.size), once.shape, x.dtype, CHANNELS_LAST if is_image else once.order)
    return own._replace(shape=x.shape)


def _without_repeats(x: Tensor) -> Tensor:
    return x._replace(
        shape=tuple(length if stride else 1 for length, stride in zip(x.shape, x.strides, strict=True))
    )


def _requantized(node: Node, stored: Mapping[Buffer, Quantization]) -> Node:
    """A node whose formula reads and writes its operands as they are stored."""
    if isinstance(op := node.op, ir.Attention):
        return node._replace(op=replace(op, formula=requantize_map(op.formula, [], None)))
    if not isinstance(op, ir.Map):
        return node
    inputs = [stored.get(x.buffer) for x in node.reads.values()]
    formula = requantize_map(op.formula, inputs, stored.get(node.writes["y"].buffer))
    return node if formula is op.formula else node._replace(op=replace(op, formula=formula))
