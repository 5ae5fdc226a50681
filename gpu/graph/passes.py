"""The optimiser: an ordered list of functions from graph to graph."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from gpu.graph.ir import Conv, Graph, Node, Pack, Pointwise, Tensor


def schedule(graph: Graph) -> Graph:
    """Drop what no output needs, and run each node as late as it can, its residual's branch last."""
    producers = {node.output.id: node for node in graph.nodes}
    ordered: dict[int, Node] = {}
    stack = [port.tensor.id for port in reversed(graph.outputs)]
    while stack:
        node = producers[stack[-1]]
        waiting = [read.id for read in node.inputs if read.id in producers and read.id not in ordered]
        if waiting:
            stack.append(waiting[0])
        else:
            ordered[stack.pop()] = node
    return replace(graph, nodes=tuple(ordered.values()))


def fuse_epilogues(graph: Graph) -> Graph:
    """Fold BatchNorm, bias, residual and activation into the node before them, if nothing else reads it."""
    reads = Counter(read.id for node in graph.nodes for read in node.inputs)
    depth = {port.tensor.id: 0 for port in graph.inputs}
    nodes: dict[int, Node] = {}
    for node in graph.nodes:
        depth[node.output.id] = 1 + max(depth[read.id] for read in node.inputs)
        nodes[node.output.id] = node
        if not isinstance(node.op, Pointwise):
            continue
        # Either side of an addition can take the other as its residual. The longer branch does.
        for side in sorted(node.inputs, key=lambda read: -depth[read.id]):
            fused = _absorb(nodes[side.id], node, node.op) if reads[side.id] == 1 else None
            if fused:
                del nodes[side.id]
                nodes[node.output.id] = fused
                break
    return replace(graph, nodes=tuple(nodes.values()))


def pad_input_channels(graph: Graph) -> Graph:
    """Give an RGB input a fourth, zero channel: tensor-core engines cannot load rows of three."""
    padded: dict[int, Tensor] = {}
    for node in graph.nodes:
        tensor = node.output
        if isinstance(node.op, Pack) and tensor.shape.c < 4:
            readers = graph.readers(tensor)
            if all(isinstance(reader.op, Conv) and tensor not in reader.inputs[1:] for reader in readers):
                padded[tensor.id] = Tensor(tensor.id, tensor.shape._replace(c=4))
    nodes = (
        replace(
            node,
            inputs=tuple(padded.get(read.id, read) for read in node.inputs),
            output=padded.get(node.output.id, node.output),
        )
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


PASSES: tuple[Callable[[Graph], Graph], ...] = (schedule, fuse_epilogues, schedule, pad_input_channels)


def optimise(graph: Graph) -> Graph:
    for run in PASSES:
        graph = run(graph)
    return graph


def _absorb(producer: Node, node: Node, op: Pointwise) -> Node | None:
    if not isinstance(producer.op, Conv | Pointwise):
        return None
    epilogue = producer.op.epilogue.then(op.epilogue)
    if epilogue is None:
        return None
    residual = tuple(read for read in node.inputs if read != producer.output)
    fused = replace(producer.op, epilogue=epilogue)
    return replace(producer, op=fused, inputs=producer.inputs + residual, output=node.output)
