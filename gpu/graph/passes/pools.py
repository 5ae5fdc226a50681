"""The pass that moves an average pool behind the 1×1 convolution that reads it, onto fewer channels."""

from dataclasses import replace

import numpy as np

from gpu.graph.formula import parse
from gpu.graph.ir import Conv, Graph, Map, Node, Pool, Window, numbered
from gpu.graph.tensors import CHANNELS_LAST, Buffer, Tensor

_SUM = Map(parse("a + b", ("a", "b")))
# Below this, the launch that the bias then takes costs more than the pool saves.
_MIN_POOLED_ELEMENTS = 1 << 20


def pool_after_reduction(graph: Graph) -> Graph:
    """Exchanges the two, as in an Inception block. Both are linear, so only the bias must stay last."""
    readers, writers = graph.readers(), graph.writers()
    nodes = {node.name: [node] for node in graph.nodes}
    for pool in graph.nodes:
        if not isinstance(pool.op, Pool) or pool.op.kind == "max":
            continue
        x, y = pool.reads["x"], pool.writes["y"]
        if x.shape != y.shape or x.size < _MIN_POOLED_ELEMENTS or len(writers[y.buffer]) > 1:
            continue
        match readers[y.buffer]:
            case [Node(op=Conv() as op) as conv] if conv.reads == {"x": y} and _is_reduction(op):
                nodes[pool.name], nodes[conv.name] = [], _exchanged(pool, conv, op)
    return graph.with_nodes(node for each in nodes.values() for node in each)


def _is_reduction(op: Conv) -> bool:
    is_plain = op.window == Window() and op.groups == 1 and not (op.phases or op.weight_quantization)
    return is_plain and 2 * op.weight.shape[0] <= op.weight.shape[1]


def _exchanged(pool: Node, conv: Node, op: Conv) -> list[Node]:
    y, values = conv.writes["y"], op.epilogue.bias.astype(np.float32)
    sums, pooled = (Tensor.dense(Buffer(y.size), y.shape, y.dtype, CHANNELS_LAST) for _ in range(2))
    bias = Tensor.dense(Buffer(values.size, "float32", values), (values.size, 1, 1), values.dtype)
    unbiased = replace(op, epilogue=op.epilogue._replace(bias=np.zeros(values.size)))
    return [
        conv._replace(op=unbiased, reads=pool.reads, writes={"y": sums}),
        pool._replace(reads={"x": sums}, writes={"y": pooled}),
        Node(
            f"{conv.name}/bias",
            "Add",
            _SUM,
            numbered([pooled, bias.expanded(y.shape)]),
            {"y": y},
            conv.origin,
        ),
    ]
