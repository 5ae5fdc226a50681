"""The pass that joins a product, a softmax and another product, so that the scores are never stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpu.graph.formula import COPY, Composer, Formula
from gpu.graph.ir import Attention, Graph, Map, MatMul, Node, Softmax, numbered
from gpu.graph.tensors import Buffer, Tensor

# A block keeps whole rows of q and of the result on the chip.
_MAX_HEAD_SIZE = 128
_SCALING = (("mul", 0, 1),)


def fuse_attention(graph: Graph) -> Graph:
    """Also takes a formula of the scores, such as a bias or a mask, and constant factors of q and k."""
    links = _Links(graph.readers(), graph.writers())
    fused = (isinstance(node.op, MatMul) and links.attention(node) for node in graph.nodes)
    # The nodes that were joined are left with no reader, and `schedule` drops them.
    return graph.with_nodes(new or node for node, new in zip(graph.nodes, fused, strict=True))


@dataclass(frozen=True)
class _Links:
    readers: Mapping[Buffer, Sequence[Node]]
    writers: Mapping[Buffer, Sequence[Node]]

    def attention(self, last: Node) -> Node | None:
        """The node that replaces the second product, if it is one."""
        softmax = self._source(last.reads["a"])
        if zeroes_nan := bool(softmax and _replaces_nan(softmax)):
            softmax = softmax and self._source(softmax.reads["x.0"])
        if not softmax or softmax.op != Softmax(softmax.writes["y"].ndim - 1):
            return None
        scores, formula = softmax.reads["x"], COPY
        inputs = [scores]
        if (between := self._source(scores)) and isinstance(between.op, Map):
            if between.op.reduction or between.op.formula.fetched:
                return None
            formula, inputs = between.op.formula, list(between.reads.values())
        products = {x: n for x in inputs if (n := self._source(x)) and isinstance(n.op, MatMul)}
        if not products:
            return None
        scores, first = next(iter(products.items()))
        others = [x for x in inputs if x != scores]
        if any(x.buffer is scores.buffer for x in others):
            return None
        (q, q_factor), (k, k_factor) = self._unscaled(first.reads["a"]), self._unscaled(first.reads["b"])
        tensors = {"q": q, "k": k, "v": last.reads["b"], "y": last.writes["y"]}
        views = {r: y for r, x in tensors.items() if (y := x.reshaped((*scores.shape[:-2], *x.shape[-2:])))}
        if len(views) < len(tensors) or max(q.shape[-1], last.writes["y"].shape[-1]) > _MAX_HEAD_SIZE:
            return None
        op = Attention(_of_scores(formula, inputs, scores, q_factor * k_factor), zeroes_nan)
        y = views.pop("y")
        return last._replace(op_type="Attention", op=op, reads=views | numbered(others), writes={"y": y})

    def _source(self, x: Tensor) -> Node | None:
        """The one node that writes these matrices, just as they are read, and for no other reader."""
        writers = self.writers[x.buffer]
        if len(writers) != 1 or len(self.readers[x.buffer]) != 1 or not x.is_row_major:
            return None
        y = writers[0].writes.get("y")
        return writers[0] if y and y.is_row_major and y.shape[-2:] == x.shape[-2:] else None

    def _unscaled(self, x: Tensor) -> tuple[Tensor, float]:
        match self.writers[x.buffer]:
            case [Node(op=Map(Formula(1, (factor,), steps), None, ())) as node] if steps == _SCALING:
                if node.writes["y"].is_whole and (source := x.moved(node.writes["y"], node.reads["x.0"])):
                    return source, factor
        return x, 1.0


def _replaces_nan(node: Node) -> bool:
    """Whether it is Where(IsNaN(x), 0, x)."""
    steps = (("equal", 0, 0), ("opposite", 2), ("where", 3, 1, 0))
    return node.op == Map(Formula(1, (0.0,), steps))


def _of_scores(formula: Formula, inputs: Sequence[Tensor], scores: Tensor, factor: float) -> Formula:
    """The formula with the scores as its first input, and scaled."""
    composer = Composer([scores, *(x for x in inputs if x != scores)])
    scaled = composer.input(scores)
    if factor != 1:
        scaled = composer.step("mul", scaled, composer.number(factor))
    return composer.finish(
        composer.apply(formula, [scaled if x == scores else composer.input(x) for x in inputs])
    )[0]
