"""The pass that takes convolutions and products back to the device after a shape that depends on the data.

The importer leaves every such node to the host. Those between heavy ones become one `Subgraph`, which is
planned when its shapes are known. Cheap nodes before and after stay, since they would cost more to plan.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpu.graph import ir
from gpu.graph.constants import FoldedGraph
from gpu.graph.ir import Graph, Node
from gpu.graph.operators.elementwise import ACTIVATIONS
from gpu.graph.tensors import Array, Buffer, Tensor

HEAVY = {
    "Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "FusedConv", "FusedGemm", "FusedMatMul",
    "ConvInteger", "Gemm", "MatMul", "QLinearConv", "RoiAlign",
}  # fmt: skip
# These follow a heavy node into its subgraph, where they are fused or make its result smaller.
_TAILS = {
    *ACTIVATIONS, "Add", "AveragePool", "BatchNormalization", "Flatten", "GlobalAveragePool", "GlobalMaxPool",
    "MaxPool", "Mul",
}  # fmt: skip
# These stay on the host: their rows depend on each other, so each count would need a plan of its own.
_SELECTIONS = {"NonMaxSuppression", "Scatter", "ScatterElements", "ScatterND", "TopK"}
# The shapes of these depend on the values of every input but the first.
_SHAPED_BY_INPUTS = {"Expand", "Pad", "Range", "Reshape", "Resize", "Slice", "Split", "Tile"}


def gather_subgraphs(graph: Graph, folded: FoldedGraph) -> Graph:
    """Replaces host nodes with subgraphs. The nodes must be in order, and need `schedule` afterwards."""
    hosted = {node.name: node for node in graph.nodes if isinstance(node.op, ir.Host)}
    if not any(node.op_type in HEAVY for node in hosted.values()):
        return graph
    writers = {y.buffer: node for node in graph.nodes for y in node.writes.values()}
    sources = {
        name: [writers[x.buffer].name for x in node.reads.values() if x.buffer in writers]
        for name, node in hosted.items()
    }
    shapes: set[Buffer] = set()
    # A node that cannot be in a subgraph starts a level, so that no path leaves a subgraph and comes back.
    levels: dict[str, int] = defaultdict(int)
    eligible: list[str] = []
    for name, node in hosted.items():
        is_shape = _is_shape_arithmetic(node, shapes)
        shapes.update(y.buffer for y in node.writes.values() if is_shape)
        is_eligible = is_shape or _can_return(node, shapes)
        levels[name] = max((levels[source] for source in sources[name]), default=0) + (not is_eligible)
        eligible += [name] if is_eligible else []
    allowed = set(eligible)
    near = {
        name: [s for s in sources[name] if s in allowed and levels[s] == levels[name]] for name in eligible
    }
    groups = _components(_members(hosted, near), near)
    readers, replaced = graph.readers(), {name for group in groups for name in group}
    outputs = {y.buffer for y in graph.outputs.values()}
    added = []
    for group in groups:
        inside = set(group)
        results = [
            y
            for name in group
            for y in hosted[name].writes.values()
            if y.buffer in outputs or any(reader.name not in inside for reader in readers[y.buffer])
        ]
        added.append(_subgraph([hosted[name] for name in group], results, writers, shapes, folded))
    return graph.with_nodes([*(node for node in graph.nodes if node.name not in replaced), *added])


def _is_shape_arithmetic(node: Node, shapes: set[Buffer]) -> bool:
    if not isinstance(node.op, ir.Host) or not node.op.node.is_foldable or node.op.node.has_subgraphs:
        return False
    return node.op_type in ("Shape", "Size") or all(x.buffer in shapes for x in node.reads.values())


def _can_return(node: Node, shapes: set[Buffer]) -> bool:
    if not isinstance(op := node.op, ir.Host) or op.reason != ir.DEPENDS_ON_DATA or op.node.has_subgraphs:
        return False
    settings = op.node.inputs[1:] if node.op_type in _SHAPED_BY_INPUTS else ()
    is_shaped = all(node.reads[name].buffer in shapes for name in settings if name in node.reads)
    return is_shaped and node.op_type not in _SELECTIONS and "Sequence" not in node.op_type


def _members(nodes: Mapping[str, Node], sources: Mapping[str, Sequence[str]]) -> list[str]:
    """The heavy nodes, those on a path between two of them, and their tails, in order."""
    heavy = {name for name in sources if nodes[name].op_type in HEAVY}
    after, before = set(heavy), set(heavy)
    for name in sources:
        if not after.isdisjoint(sources[name]):
            after.add(name)
    for name in reversed(list(sources)):
        if name in before:
            before.update(sources[name])
    members = after & before
    for name, own in sources.items():
        if (
            nodes[name].op_type in _TAILS
            and own
            and len(own) == len(nodes[name].reads)
            and members.issuperset(own)
        ):
            members.add(name)
    return [name for name in sources if name in members]


def _components(members: Sequence[str], sources: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """The connected groups of the members, each in order."""
    parents = {name: name for name in members}

    def root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for name in members:
        for source in filter(parents.__contains__, sources[name]):
            parents[root(name)] = root(source)
    groups = defaultdict(list)
    for name in members:
        groups[root(name)].append(name)
    return list(groups.values())


def _subgraph(
    members: Sequence[Node],
    results: Iterable[Tensor],
    writers: Mapping[Buffer, Node],
    shapes: set[Buffer],
    folded: FoldedGraph,
) -> Node:
    """The node for a group. Its values are renamed as the host knows them, which is unique across scopes."""
    constants: dict[str, Array] = {}
    reads: dict[str, Tensor] = {}
    nodes, written = [], {y.buffer for node in members for y in node.writes.values()}
    by_value, varying = set(), set()
    for member in members:
        assert isinstance(member.op, ir.Host)
        names = {role: _host_name(x) for role, x in (*member.reads.items(), *member.writes.items())}
        for role, value in member.op.known.items():
            names[role] = f"{member.name}:{role}"
            constants[names[role]] = value
        nodes.append(member.op.node.renamed(names, constants))
        for x in (x for x in member.reads.values() if x.buffer not in written):
            name, writer = _host_name(x), writers.get(x.buffer)
            is_download = writer is not None and writer.op == ir.Transfer()
            reads[name] = writer.reads["x"] if writer and is_download else x
            by_value.update([name] if x.buffer in shapes else [])
            varying.update([name] if not is_download and not x.shape else [])
    writes = {_host_name(y): y for y in results}
    body = FoldedGraph(folded.opsets, tuple(nodes), constants, tuple(reads), tuple(writes), folded.memo)
    main = next(node for node in members if node.op_type in HEAVY)
    op = ir.Subgraph(body, frozenset(varying), frozenset(by_value))
    return Node(main.name, "Subgraph", op, reads, writes, main.origin)


def _host_name(x: Tensor) -> str:
    return x.buffer.host or ""
