"""The passes that move elementwise work into a convolution's weights and epilogue."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpu.graph.formula import Composer, Formula
from gpu.graph.ir import Conv, Graph, Map, Node, as_activation
from gpu.graph.tensors import Array, Buffer, Tensor

# The tuner checks an epilogue on random sums, so it must neither leave its domain nor magnify rounding.
_SMOOTH = {
    "add", "sub", "mul", "neg", "abs", "minimum", "maximum", "relu", "leaky", "elu", "sigmoid", "silu",
    "tanh", "erf", "softplus", "fake_quantize",
}  # fmt: skip
_LARGEST_NUMBER = 256
MAX_VECTORS = 4

# Takes a convolution, the elementwise node that alone reads it, and that node's formula, inputs and output
# as the convolution sees them. Gives the two as one node, if it can.
_Merge = Callable[[Node, Conv, Formula, list[Tensor], Tensor], Node | None]


def fold_scales(graph: Graph) -> Graph:
    """Folds BatchNorm, and any other product or sum with a per-channel constant, into the weights."""
    return _merge_readers(graph, _fold)


def fuse_epilogues(graph: Graph) -> Graph:
    """Fuses a formula of the sums, of per-channel constants, and of one more tensor at most."""
    return _merge_readers(graph, _fuse)


def _merge_readers(graph: Graph, merge: _Merge) -> Graph:
    readers, writers = graph.readers(), graph.writers()
    depth: dict[Buffer, int] = {}
    bare: dict[Buffer, Node] = {}  # convolutions that have no activation or residual yet
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        level = 1 + max([depth.get(x.buffer, 0) for x in node.reads.values()], default=0)
        depth.update((y.buffer, level) for y in node.writes.values())
        if isinstance(node.op, Map) and not node.op.reduction:
            # Either side of an addition can take the other as its residual. The longer branch does.
            sums = [x for x in node.reads.values() if x.buffer in bare and len(readers[x.buffer]) == 1]
            for x in sorted(sums, key=lambda x: -depth[x.buffer]):
                if merged := _merged(bare[x.buffer], node, x, merge):
                    del nodes[merged.name]
                    node = merged
                    break
        nodes[node.name] = node
        if isinstance(node.op, Conv) and node.op.epilogue.activation == "none":
            y = node.writes["y"]
            if "residual" not in node.reads and len(writers[y.buffer]) == 1:
                bare[y.buffer] = node
    return graph.with_nodes(nodes.values())


def _merged(conv: Node, node: Node, x: Tensor, merge: _Merge) -> Node | None:
    sums = conv.writes["y"]
    if not (isinstance(conv.op, Conv) and isinstance(node.op, Map)) or node.op.formula.fetched:
        return None
    if x != sums and not x.is_whole:
        return None
    tensors = [*node.reads.values(), node.writes["y"]]
    *inputs, y = seen = [moved for tensor in tensors if (moved := sums.moved(x, tensor))]
    if len(seen) < len(tensors) or not y.pitch or sum(read.buffer is sums.buffer for read in inputs) > 1:
        return None
    return merge(conv, conv.op, node.op.formula, inputs, y)


def _fold(conv: Node, op: Conv, formula: Formula, inputs: list[Tensor], y: Tensor) -> Node | None:
    if any(step[0] not in ("add", "sub", "mul") for step in formula.steps):
        return None
    # Each value is `scale * sums + bias`, with a scale of None for a constant.
    values: list[tuple[Array | None, Array | float]] = []
    for x in inputs:
        if x.buffer is conv.writes["y"].buffer:
            values.append((op.epilogue.scale, op.epilogue.bias))
        elif (vector := per_channel(x)) is not None:
            values.append((None, np.resize(vector, len(op.weight))))
        else:
            return None
    values += [(None, number) for number in formula.numbers]
    for function, first, second in formula.steps:
        (a, b), (c, d) = values[first], values[second]
        if a is not None and c is not None:
            return None
        if function == "mul":
            values.append((a * d if a is not None else c * b if c is not None else None, b * d))
        elif function == "add":
            values.append((c if a is None else a, b + d))
        else:
            values.append((a if c is None else -c, b - d))
    scale, bias = values[-1]
    if scale is None or not np.isfinite(scale + bias).all():
        return None
    epilogue = op.epilogue._replace(scale=scale, bias=np.asarray(bias))
    return conv._replace(op=replace(op, epilogue=epilogue), writes={"y": y})


def _fuse(conv: Node, op: Conv, formula: Formula, inputs: list[Tensor], y: Tensor) -> Node | None:
    if not is_smooth(formula):
        return None
    sums = [x for x in inputs if x.buffer is conv.writes["y"].buffer]
    vectors = {x: np.resize(vector, len(op.weight)) for x in inputs if (vector := per_channel(x)) is not None}
    others = [x for x in inputs if x not in sums and x not in vectors]
    if len(others) > 1 or len(vectors) > MAX_VECTORS or not all(x.pitch for x in others):
        return None
    composer = Composer([*sums, *others, *vectors])
    formula, _ = composer.finish(composer.apply(formula, [composer.input(x) for x in inputs]))
    activation = formula if vectors else as_activation(formula, bool(others))
    epilogue = op.epilogue._replace(activation=activation, vectors=tuple(vectors.values()))
    reads = {**conv.reads, **dict(zip(["residual"], others, strict=False))}
    return conv._replace(op=replace(op, epilogue=epilogue), reads=reads, writes={"y": y})


def is_smooth(formula: Formula) -> bool:
    is_bounded = all(abs(number) <= _LARGEST_NUMBER for number in formula.numbers)
    return is_bounded and all(step[0] in _SMOOTH for step in formula.steps)


def per_channel(x: Tensor) -> Array | None:
    """The values of a constant that varies along the channels alone."""
    image, channel, row, column = x.strides
    if x.buffer.values is None or image or row or column or x.dtype.kind != "f":
        return None
    return np.asarray(x.buffer.values.ravel()[x.offset + channel * np.arange(x.shape[1])], np.float64)
