"""The pass that moves elementwise work into the loads of the 1×1 convolution that reads it."""

from dataclasses import replace

from gpu.graph.formula import Composer
from gpu.graph.ir import Conv, Graph, Map, Node, Pool, Prologue, Window
from gpu.graph.passes.epilogues import MAX_VECTORS, is_smooth, per_channel

# Each tile of output channels computes the prologue again.
_MAX_OUT_CHANNELS = 512


def fuse_prologues(graph: Graph) -> Graph:
    """Fuses a formula of one tensor and of per-channel constants, as in a pre-activation block."""
    readers, writers = graph.readers(), graph.writers()
    nodes = {node.name: node for node in graph.nodes}
    for node in graph.nodes:
        if not isinstance(op := node.op, Map) or op.axes or not op.formula.steps or not is_smooth(op.formula):
            continue
        y, inputs = node.writes["y"], list(node.reads.values())
        if y.buffer.quantization or any(step[0] == "fake_quantize" for step in op.formula.steps):
            continue
        if y.ndim != 4 or len(readers[y.buffer]) != 1 or len(writers[y.buffer]) != 1:
            continue
        conv = nodes[readers[y.buffer][0].name]
        vectors = {x: vector for x in inputs if (vector := per_channel(x)) is not None}
        others = [x for x in inputs if x not in vectors]
        if not isinstance(conv.op, Conv) or not _can_take(conv, conv.op, node) or len(vectors) > MAX_VECTORS:
            continue
        # What a convolution reads has its type, so the source must be as narrow already.
        sources = writers[others[0].buffer] if len(others) == 1 and others[0].pitch else []
        if sources and all(isinstance(each.op, Conv | Pool) or each.is_copy for each in sources):
            composer = Composer([*others, *vectors])
            formula, _ = composer.finish(composer.apply(op.formula, [composer.input(x) for x in inputs]))
            fused = replace(conv.op, prologue=Prologue(formula, tuple(vectors.values())))
            nodes[conv.name] = conv._replace(op=fused, reads={**conv.reads, "x": others[0]})
            del nodes[node.name]
    return graph.with_nodes(nodes.values())


def _can_take(conv: Node, op: Conv, source: Node) -> bool:
    y = source.writes["y"]
    if op.window != Window() or op.groups > 1 or len(op.weight) > _MAX_OUT_CHANNELS or "gate" in conv.reads:
        return False
    is_image = y.shape[2] * y.shape[3] > 1
    return is_image and conv.reads["x"] == y and sum(x.buffer is y.buffer for x in conv.reads.values()) == 1
