"""The pass that fuses a squeeze-excite block's mean and gate into the convolutions around it."""

from gpu.graph.formula import parse
from gpu.graph.ir import Conv, Graph, Map, Node, Window

_PRODUCT = Map(parse("a * b", ("a", "b")))


def fuse_squeeze_excite(graph: Graph) -> Graph:
    """Makes a depthwise convolution give its output's mean, and a 1×1 convolution gate its own input."""
    readers, writers = graph.readers(), graph.writers()
    nodes = {node.name: node for node in graph.nodes}
    for node in graph.nodes:
        if not isinstance(node.op, Map) or len(writers[(y := node.writes["y"]).buffer]) > 1:
            continue
        if any(x.buffer.quantization for x in node.reads.values()):
            continue
        if node.is_global_mean:
            conv = _only(nodes, writers[(x := node.reads["x.0"]).buffer])
            if conv and isinstance(conv.op, Conv) and conv.op.is_depthwise and conv.writes == {"y": x}:
                nodes[conv.name] = conv._replace(writes={"y": x, "mean_y": y})
                del nodes[node.name]
        elif node.op == _PRODUCT and y.ndim == 4 and y.shape[2] * y.shape[3] > 1:
            conv = _only(nodes, readers[y.buffer])
            gate, x = sorted(node.reads.values(), key=lambda x: any(x.strides[2:]))
            if conv and _can_gate(conv, node) and x.pitch and not any(gate.strides[2:]):
                gate = gate._replace(shape=(*gate.shape[:2], 1, 1))
                if gate.pitch == gate.shape[1]:
                    nodes[conv.name] = conv._replace(reads={**conv.reads, "x": x, "gate": gate})
                    del nodes[node.name]
    return graph.with_nodes(nodes.values())


def _only(nodes: dict[str, Node], among: list[Node]) -> Node | None:
    return nodes.get(among[0].name) if len(among) == 1 else None


def _can_gate(conv: Node, product: Node) -> bool:
    y = product.writes["y"]
    if not isinstance(conv.op, Conv) or conv.op.window != Window() or conv.op.groups > 1:
        return False
    return conv.reads["x"] == y and sum(x.buffer is y.buffer for x in conv.reads.values()) == 1
