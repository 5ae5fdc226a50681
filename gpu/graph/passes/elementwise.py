"""The passes that join chains of elementwise nodes into one formula."""

from collections.abc import Mapping
from dataclasses import replace

from gpu.graph.builder import FLOATS
from gpu.graph.formula import Composer, Formula, Instruction
from gpu.graph.ir import Graph, Map, Node, numbered
from gpu.graph.tensors import Buffer, Tensor

# Bounds on a kernel's parameters, and on the time to compile it.
_MAX_INPUTS = 16
_MAX_NODES = 48
# A block keeps whole rows in its registers.
_MAX_ROW_LENGTH = 4096
# Up to this many elements, fewer launches count for more than coalesced loads.
_MAX_STRIDED_SIZE = 1 << 18


def fuse_formulas(graph: Graph) -> Graph:
    """Joins nodes that read each other's outputs through no view. The result may still be an epilogue."""
    return _fuse(graph, moving=False)


def fuse_row_reductions(graph: Graph) -> Graph:
    """Joins reductions along one axis with the formulas around them, as in a layer norm."""
    return _fuse(graph, moving=False, rows=True)


def fuse_into_movement(graph: Graph) -> Graph:
    """Joins the remaining formulas through views, and into the copies and reductions that read them."""
    return _fuse(graph, moving=True)


def _fuse(graph: Graph, moving: bool, rows: bool = False) -> Graph:
    """Walks back from the last node, adding each to the chain that all its readers belong to."""
    readers, writers = graph.readers(), graph.writers()
    chains: dict[str, _Chain] = {}
    kept = []
    for node in reversed(graph.nodes):
        if isinstance(node.op, Map):
            buffer = node.writes["y"].buffer
            reading = {chains.get(reader.name) for reader in readers[buffer]}
            chain = reading.pop() if len(reading) == 1 and len(writers[buffer]) == 1 else None
            is_plain = not (node.op.reduction or node.op.axes)
            if chain and (
                (is_plain and chain.take(node, node.op.formula, moving))
                or (rows and chain.take_column(node, node.op))
            ):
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
        if not self._has_room(node):
            return False
        if y in views and len(views) == 1:
            found = {y: reads}
        elif not moving or (sum(view.size for view in views) > y.size and not node.is_copy):
            return False  # in the second case, elements would be computed several times
        else:
            found = {view: [x for read in reads if (x := _seen_as(view, y, read))] for view in views}
        if any(len(inputs) < len(reads) for inputs in found.values()):
            return False
        self._add(node, formula, found)
        return True

    def take_column(self, node: Node, op: Map) -> bool:
        """Takes a node that gives one value for each row: a reduction, or a formula of such values."""
        y, shape, reads = node.writes["y"], self._last.writes["y"].shape, list(node.reads.values())
        axes = tuple(
            axis for axis, pair in enumerate(zip(y.shape, shape, strict=False)) if pair[0] != pair[1]
        )
        if y.ndim != len(shape) or len(axes) != 1 or self._op.axes not in ((), axes) or op.formula.fetched:
            return False
        view, is_short = y.expanded(shape), y.shape[axes[0]] == 1 and shape[axes[0]] <= _MAX_ROW_LENGTH
        is_cheap = self._last.writes["y"].strides[axes[0]] == 1 or view.size <= _MAX_STRIDED_SIZE
        if not (is_short and is_cheap and self._has_room(node)) or list(self._inputs[y.buffer]) != [view]:
            return False
        if not op.reduction:
            self._add(node, op.formula, {view: [x.expanded(shape) for x in reads]})
        elif op.reduction in ("sum", "mean", "max") and y.dtype in FLOATS and reads[0].shape == shape:
            last = op.formula.inputs + len(op.formula.numbers) + len(op.formula.steps) - 1
            steps = (*op.formula.steps, (f"row_{op.reduction}", last))
            self._add(node, op.formula._replace(steps=steps), {view: reads})
            self._op = replace(self._op, axes=axes)
        else:
            return False
        return True

    def _has_room(self, node: Node) -> bool:
        buffer = node.writes["y"].buffer
        if buffer in self._fetched or len(self._computed) >= _MAX_NODES:
            return False
        return len(self._inputs) + len(self._inputs[buffer]) * len(node.reads) <= _MAX_INPUTS

    def _add(self, node: Node, formula: Formula, found: Mapping[Tensor, list[Tensor]]) -> None:
        del self._inputs[node.writes["y"].buffer]
        for view, inputs in found.items():
            self._computed[view] = formula, inputs
            self._read(formula, inputs)
        if self._named_after.is_copy:
            self._named_after = node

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
