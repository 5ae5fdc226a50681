"""The passes that join chains of elementwise nodes into one formula."""

from dataclasses import replace

from gpu.graph.formula import Composer, Formula, Instruction
from gpu.graph.ir import Graph, Map, Node, numbered
from gpu.graph.tensors import Buffer, Tensor

# Bounds on a kernel's parameters, and on the time to compile it.
_MAX_INPUTS = 16
_MAX_NODES = 48


def fuse_formulas(graph: Graph) -> Graph:
    """Joins nodes that read each other's outputs through no view. The result may still be an epilogue."""
    return _fuse(graph, moving=False)


def fuse_into_movement(graph: Graph) -> Graph:
    """Joins the remaining formulas through views, and into the copies and reductions that read them."""
    return _fuse(graph, moving=True)


def _fuse(graph: Graph, moving: bool) -> Graph:
    """Walks back from the last node, adding each to the chain that all its readers belong to."""
    readers, writers = graph.readers(), graph.writers()
    chains: dict[str, _Chain] = {}
    kept = []
    for node in reversed(graph.nodes):
        if isinstance(node.op, Map):
            buffer = node.writes["y"].buffer
            reading = {chains.get(reader.name) for reader in readers[buffer]}
            chain = reading.pop() if len(reading) == 1 and len(writers[buffer]) == 1 else None
            if chain and not node.op.reduction and chain.take(node, node.op.formula, moving):
                chains[node.name] = chain
                continue
            if moving or not (node.op.reduction or node.is_copy):
                chains[node.name] = _Chain(node, node.op)
        kept.append(node)
    return graph.with_nodes(
        chains[node.name].fused() if node.name in chains else node for node in reversed(kept)
    )


class _Chain:
    def __init__(self, last: Node, op: Map) -> None:
        self._last, self._op, self._named_after = last, op, last
        self._inputs: dict[Buffer, dict[Tensor, None]] = {}
        self._fetched: set[Buffer] = set()
        self._computed: dict[Tensor, tuple[Formula, list[Tensor]]] = {}
        self._read(op.formula, list(last.reads.values()))

    def take(self, node: Node, formula: Formula, moving: bool) -> bool:
        y, reads = node.writes["y"], list(node.reads.values())
        views = self._inputs[y.buffer]
        if y.buffer in self._fetched or len(self._computed) >= _MAX_NODES:
            return False
        if len(self._inputs) + len(views) * len(reads) > _MAX_INPUTS:
            return False
        if y in views and len(views) == 1:
            found = {y: reads}
        elif not moving or (sum(view.size for view in views) > y.size and not node.is_copy):
            return False  # in the second case, elements would be computed several times
        else:
            found = {view: [x for read in reads if (x := _seen_as(view, y, read))] for view in views}
        if any(len(inputs) < len(reads) for inputs in found.values()):
            return False
        del self._inputs[y.buffer]
        for view, inputs in found.items():
            self._computed[view] = formula, inputs
            self._read(formula, inputs)
        if self._named_after.is_copy:
            self._named_after = node
        return True

    def fused(self) -> Node:
        if not self._computed:
            return self._last
        composer, handles = Composer[Tensor](), dict[Tensor, Instruction]()

        def value(x: Tensor) -> Instruction:
            if x not in self._computed:
                return composer.input(x)
            if x not in handles:
                formula, inputs = self._computed[x]
                handles[x] = composer.apply(formula, [value(read) for read in inputs])
            return handles[x]

        answer = composer.apply(self._op.formula, [value(x) for x in self._last.reads.values()])
        formula, inputs = composer.finish(answer)
        op = replace(self._op, formula=formula)
        return self._named_after._replace(op=op, reads=numbered(inputs), writes=self._last.writes)

    def _read(self, formula: Formula, inputs: list[Tensor]) -> None:
        for x in inputs:
            self._inputs.setdefault(x.buffer, {})[x] = None
        self._fetched.update(inputs[index].buffer for index in formula.fetched)


def _seen_as(view: Tensor, y: Tensor, x: Tensor) -> Tensor | None:
    """The elements of input x that lie behind a view of output y. Axes that x is fetched along stay."""
    rank = y.ndim
    moved = view.moved(y, x._replace(shape=x.shape[:rank], strides=x.strides[:rank]))
    return moved and moved._replace(
        shape=moved.shape + x.shape[rank:], strides=moved.strides + x.strides[rank:]
    )
