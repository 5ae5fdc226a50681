"""A model as one optimised graph for each shape that is planned at load, and the means to make more."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from gpu.errors import InputError, ModelError, UnsupportedModelError
from gpu.graph.constants import FoldedGraph, fold_constants
from gpu.graph.importer import Importer
from gpu.graph.ir import Conv, Graph, Host, InputShapes, Subgraph, Transfer, format_shapes
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec, signature, structure_digest
from gpu.graph.passes import optimise
from gpu.graph.passes.subgraphs import gather_subgraphs
from gpu.graph.probe import Probe
from gpu.graph.tensors import MAX_ELEMENTS


@dataclass(frozen=True)
class Network:
    """A model ready for planning, with a graph for each shape that is planned at load.

    `buckets` are the batch sizes that merged rows run at, in rising order. A model whose rows cannot be
    merged has none, and runs at each request's own shape. `structure` identifies it in the plan store.
    `on_host` has the reason for each node, by origin, whose kernel failed. `other_probes` are of the
    shapes that were named beside the probe's.
    """

    folded: FoldedGraph
    signature: Signature
    probe: Probe
    buckets: tuple[int, ...]
    graphs: Mapping[InputShapes, Graph]
    structure: str = ""
    on_host: Mapping[str, str] = field(default_factory=dict)
    other_probes: tuple[Probe, ...] = ()

    def graph(self, shapes: InputShapes) -> Graph:
        """The optimised graph at these shapes. Raises InputError if the model cannot take them."""
        if shapes in self.graphs:
            return self.graphs[shapes]
        imported = Importer(self.folded, self.on_host).run(self.signature.inputs, shapes)
        return optimise(gather_subgraphs(imported, self.folded))

    def with_on_host(self, reasons: Mapping[str, str]) -> "Network":
        """The network with more nodes, given by origin, on the host."""
        network = replace(self, on_host={**self.on_host, **reasons}, graphs={})
        return replace(network, graphs={shapes: _graph(network, shapes) for shapes in self.graphs})

    def padded(self, shapes: InputShapes) -> InputShapes:
        """The shapes that these run at: theirs, with spare rows up to the next bucket."""
        return with_rows(shapes, next(size for size in self.buckets if size >= shapes[0][0]))

    def without_largest_bucket(self) -> "Network":
        graphs = {shapes: graph for shapes, graph in self.graphs.items() if shapes[0][0] < self.buckets[-1]}
        return replace(self, buckets=self.buckets[:-1], graphs=graphs)


def buckets(max_batch_size: int) -> tuple[int, ...]:
    """The powers of two below the maximum, and the maximum."""
    return (*(1 << power for power in range((max_batch_size - 1).bit_length())), max_batch_size)


def with_rows(shapes: InputShapes, rows: int) -> InputShapes:
    return tuple((rows, *dims[1:]) for dims in shapes)


def build_network(
    model: onnx.ModelProto, probe: Probe | None, batch_sizes: Sequence[int], named: Sequence[InputShapes] = ()
) -> Network:
    """Imports a model at each shape and bucket, but for buckets with a tensor of over MAX_ELEMENTS.

    Raises UnsupportedModelError if the CPU suits it better.
    """
    if probe is None:
        raise UnsupportedModelError(
            "it takes none of the probe shapes; name one with --shape", "dynamic_shape"
        )
    network = Network(fold_constants(model), signature(model), probe, (), {}, structure_digest(model))
    first = _graph(network, probe.shapes)
    _require_gpu_work(first)
    wanted = [*named, probe.shapes]
    # Strings, and values whose shape depends on the data, have no rows that could be laid end to end.
    ports = (*first.inputs.values(), *first.outputs.values())
    if probe.mergeable and not any(port.dtype == object for port in ports):
        network = replace(network, buckets=tuple(sorted(set(batch_sizes))))
        wanted = [with_rows(shapes, rows) for shapes in wanted for rows in network.buckets]
    graphs = {s: first if s == probe.shapes else _graph(network, s) for s in dict.fromkeys(wanted)}
    network = replace(network, graphs=graphs, signature=_inferred_signature(network, first))
    while len(network.buckets) > 1 and any(map(_is_too_large, network.graphs.values())):
        network = network.without_largest_bucket()
    return network


def with_probed_outputs(declared: Signature, probe: Probe | None) -> Signature:
    """A signature with the output shapes that the probe showed, if rows of one fixed shape go in."""
    if not (probe and probe.mergeable) or any(DYNAMIC in (spec.dims or ())[1:] for spec in declared.inputs):
        return declared
    outputs = (
        replace(spec, dims=(DYNAMIC, *probe.outputs[spec.name].shape[1:])) for spec in declared.outputs
    )
    return Signature(declared.inputs, tuple(outputs))


def _graph(network: Network, shapes: InputShapes) -> Graph:
    try:
        return network.graph(shapes)
    except InputError as error:
        raise ModelError(f"it cannot take {format_shapes(shapes)}: {error}") from error


def _is_too_large(graph: Graph) -> bool:
    return any(y.buffer.size > MAX_ELEMENTS for node in graph.nodes for y in node.writes.values())


def _require_gpu_work(graph: Graph) -> None:
    hosted = [node for node in graph.nodes if isinstance(node.op, Host)]
    heavy = [node for node in hosted if "Conv" in node.op_type]
    if heavy:
        is_useful = any(
            isinstance(node.op, Subgraph) or (isinstance(node.op, Conv) and "Conv" in node.op_type)
            for node in graph.nodes
        )
    else:
        is_useful = any(not isinstance(node.op, Host | Transfer) and not node.is_copy for node in graph.nodes)
    for node in () if is_useful else heavy or hosted:
        if isinstance(node.op, Host):
            raise UnsupportedModelError(
                f"the {node.op_type} node {node.name!r} needs the host: {node.op.reason}"
            )


def _inferred_signature(network: Network, graph: Graph) -> Signature:
    """The signature with the output shapes that the inputs determine, which files often leave out."""
    declared = network.signature
    if any(spec.dims is None or DYNAMIC in spec.dims for spec in declared.inputs):
        return with_probed_outputs(declared, network.probe)
    outputs = (
        spec if y.buffer.host else TensorSpec(spec.name, spec.dtype, y.shape)
        for spec, y in zip(declared.outputs, graph.outputs.values(), strict=True)
    )
    return Signature(declared.inputs, tuple(outputs))
