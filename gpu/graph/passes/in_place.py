"""The pass that removes a copy by making its producer write where the copy would have."""

from gpu.graph.ir import Attention, Conv, Graph, Map, MatMul, Node, Pool, Softmax
from gpu.graph.tensors import Buffer, Tensor


def write_in_place(graph: Graph) -> Graph:
    """Moves each buffer that is copied whole into its target, if every node that uses it can follow."""
    nodes = {node.name: node for node in graph.nodes}
    touching: dict[Buffer, set[str]] = {}
    for node in graph.nodes:
        for tensor in (*node.reads.values(), *node.writes.values()):
            touching.setdefault(tensor.buffer, set()).add(node.name)
    ports = {tensor.buffer for tensor in (*graph.inputs.values(), *graph.outputs.values())}
    for name in [node.name for node in graph.nodes if node.is_copy]:
        x, y = nodes[name].reads["x.0"], nodes[name].writes["y"]
        if x.buffer in ports or x.buffer.values is not None or not x.is_whole:
            continue
        others = touching[x.buffer] - {name}
        # A convolution could no longer tell that what it reads is quantised.
        if x.buffer.quantization not in (None, y.buffer.quantization) and len(others) > 1:
            continue
        moved = [new for other in others if (new := _moved(nodes[other], x, y))]
        if len(moved) == len(others):
            nodes.update((node.name, node) for node in moved)
            del nodes[name]
            touching[y.buffer] = (touching[y.buffer] | others) - {name}
    return graph.with_nodes(nodes.values())


def _moved(node: Node, old: Tensor, new: Tensor) -> Node | None:
    sides = [dict(node.reads), dict(node.writes)]
    for side in sides:
        for role, tensor in side.items():
            if tensor.buffer is old.buffer:
                moved = tensor.moved(old, new)
                if not moved or not _can_use(node, role, moved):
                    return None
                side[role] = moved
    return node._replace(reads=sides[0], writes=sides[1])


def _can_use(node: Node, role: str, tensor: Tensor) -> bool:
    if isinstance(node.op, Conv | Pool):
        return tensor.pitch == tensor.shape[1] if role in ("gate", "mean_y", "w") else bool(tensor.pitch)
    return isinstance(node.op, Map | Softmax | MatMul | Attention)
