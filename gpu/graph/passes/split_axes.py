"""The pass that splits a copy's axes where its source's end, so that a chain of reshapes can be one copy."""

from gpu.graph.ir import Graph, Map, Node
from gpu.graph.tensors import Buffer, Tensor


def split_copied_axes(graph: Graph) -> Graph:
    """Strides cannot say what an axis that spans two of the writer's axes reads through that writer."""
    written: dict[Buffer, Tensor] = {}
    nodes = []
    for node in graph.nodes:
        if node.is_copy and (source := written.get(node.reads["x.0"].buffer)):
            for boundary in filter(None, source.strides):
                node = _split_at(node, boundary)
        if isinstance(node.op, Map) and node.writes["y"].is_whole:
            written[node.writes["y"].buffer] = node.writes["y"]
        nodes.append(node)
    return graph.with_nodes(nodes)


def _split_at(copy: Node, boundary: int) -> Node:
    x, y = copy.reads["x.0"], copy.writes["y"]
    for axis, (length, stride) in enumerate(zip(x.shape, x.strides, strict=True)):
        if 0 < stride < boundary < stride * length and boundary % stride == 0 == length * stride % boundary:
            inner = boundary // stride
            return copy._replace(reads={"x.0": _split(x, axis, inner)}, writes={"y": _split(y, axis, inner)})
    return copy


def _split(x: Tensor, axis: int, inner: int) -> Tensor:
    shape, strides = list(x.shape), list(x.strides)
    shape[axis : axis + 1] = shape[axis] // inner, inner
    strides[axis : axis + 1] = strides[axis] * inner, strides[axis]
    return x.viewed(shape, strides)
