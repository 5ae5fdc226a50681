"""Which convolutions run in INT8, and which buffers are stored as 8 bits."""

from collections.abc import Collection, Mapping, Sequence

from gpu.graph import ir
from gpu.graph.formula import Formula
from gpu.graph.ir import Graph, Node
from gpu.graph.tensors import Buffer, Quantization, Tensor

# The quantization of each calibrated tensor, by its ONNX name.
Scales = Mapping[str, Quantization]


def has_int8_kernel(node: Node) -> bool:
    op = node.op
    if not isinstance(op, ir.Conv) or op.has_computed_weight or op.prologue:
        return False
    return "gate" not in node.reads and "mean_y" not in node.writes


def is_int8(node: Node, scales: Scales) -> bool:
    """Whether a node can run in INT8: its file has quantised it, or its input has been calibrated."""
    if not (isinstance(node.op, ir.Conv) and has_int8_kernel(node)):
        return False
    x = node.reads["x"].buffer
    return bool(x.quantization and node.op.weight_quantization) or x.name in scales


def is_quantized(graph: Graph) -> bool:
    """Whether the graph's file has quantised some convolution statically."""
    return any(is_int8(node, {}) for node in graph.nodes)


def takes_int8(node: Node, role: str, layers: Collection[str]) -> bool:
    """Whether a node's kernel can read or write that operand as 8 bits, with `layers` in INT8."""
    match node.op:
        case ir.Conv():
            return node.name in layers or (role in ("y", "residual") and "mean_y" not in node.writes)
        case ir.Map(formula, reduction):
            return not reduction if role == "y" else int(role.removeprefix("x.")) not in formula.fetched
    return isinstance(node.op, ir.Pool) or (isinstance(node.op, ir.Pack) and role == "y")


def int8_buffers(graph: Graph, layers: Collection[str], scales: Scales) -> dict[Buffer, Quantization]:
    """The buffers to store as 8 bits: what those layers read, and what else is rounded already or soon."""
    readers, writers = graph.readers(), graph.writers()
    found: dict[Buffer, Quantization] = {}
    for node in reversed(graph.nodes):
        for role, x in node.reads.items():
            buffer = x.buffer
            if buffer in found or buffer.dtype:
                continue
            from_layers = all(writer.name in layers for writer in writers[buffer])
            quantization = None
            if node.name in layers and (role == "x" or from_layers):
                quantization = buffer.quantization or scales.get(buffer.name)
            elif from_layers or _all_take_int8(buffer, [*readers[buffer], *writers[buffer]], layers):
                quantization = buffer.quantization
            is_alone = len(readers[buffer]) == 1 and sum(y.buffer is buffer for y in node.reads.values()) == 1
            if is_alone and (from_layers or all(_is_mean_pool(writer) for writer in writers[buffer])):
                quantization = quantization or _rounding_by(node, role, found)
            if quantization:
                found[buffer] = quantization
    return found


def without_rounding_before_pack(graph: Graph, stored: Mapping[Buffer, Quantization]) -> Graph:
    """Drops the step that only rounds an image for a `Pack` to 8 bits, which rounds it the same way."""
    readers, writers = graph.readers(), graph.writers()
    nodes = {node.name: node for node in graph.nodes}
    for pack in (node for node in graph.nodes if isinstance(node.op, ir.Pack)):
        x, quantization = pack.reads["x"], stored.get(pack.writes["y"].buffer)
        match writers[x.buffer]:
            case [Node(name, op=ir.Map(formula, None), reads={"x.0": source}, writes={"y": y})] if (
                quantization and len(readers[x.buffer]) == len(formula.steps) == 1 and y == x
            ):
                if source.is_row_major and _rounding_of(formula, 0) == quantization:
                    nodes[pack.name] = pack._replace(reads={"x": source})
                    del nodes[name]
    return graph.with_nodes(nodes.values())


def is_aligned(x: Tensor) -> bool:
    """Whether a convolution or a pool can use this view of 8-bit elements."""
    return x.offset % 16 == 0 and (x.pitch == x.shape[1] or (x.pitch or 1) % 16 == 0)


def _all_take_int8(buffer: Buffer, nodes: Sequence[Node], layers: Collection[str]) -> bool:
    return all(
        takes_int8(node, role, layers)
        for node in nodes
        for role, x in (*node.reads.items(), *node.writes.items())
        if x.buffer is buffer
    )


def _is_mean_pool(node: Node) -> bool:
    return isinstance(node.op, ir.Pool) and node.op.kind != "max"


def _rounding_by(node: Node, role: str, stored: Mapping[Buffer, Quantization]) -> Quantization | None:
    """The rounding that a node applies to an input before all else, which its writer could apply instead."""
    match node.op:
        case ir.Pool("max"):
            return stored.get(node.writes["y"].buffer)
        case ir.Map(formula):
            return _rounding_of(formula, int(role.removeprefix("x.")))
        case ir.Conv(epilogue=ir.Epilogue(activation=Formula() as formula)) if role == "residual":
            return _rounding_of(formula, 1)
    return None


def _rounding_of(formula: Formula, index: int) -> Quantization | None:
    match [step for step in formula.steps if index in step[1:]]:
        case [("fake_quantize", _, scale, zero)]:
            numbers = formula.numbers
            return Quantization(numbers[scale - formula.inputs], int(numbers[zero - formula.inputs]))
    return None
