"""The pass that orders the nodes."""

from gpu.graph.ir import Graph, Node


def schedule(graph: Graph) -> Graph:
    """Drops what no output needs, and runs each node as late as it can, its residual's branch last."""
    writers = graph.writers()
    ordered: dict[str, Node] = {}
    stack = [
        (node, False) for y in reversed(list(graph.outputs.values())) for node in writers[y.buffer][::-1]
    ]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            ordered.setdefault(node.name, node)
        elif node.name not in ordered:
            stack.append((node, True))
            stack += [(before, False) for x in node.reads.values() for before in writers[x.buffer]][::-1]
    return graph.with_nodes(ordered.values())
