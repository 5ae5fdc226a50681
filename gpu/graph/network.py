"""A model as one optimised graph for each batch size that it will run at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from gpu.errors import UnsupportedModelError
from gpu.graph.constants import FoldedModel, fold_constants
from gpu.graph.importer import import_graph
from gpu.graph.ir import Graph, Port
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from gpu.graph.passes import optimise


@dataclass(frozen=True)
class Network:
    """`graphs` is keyed by batch size, in rising order. A file with a fixed batch has that one alone.

    `mergeable` means that the first axis of every input and output is a batch of independent rows.
    """

    signature: Signature
    graphs: Mapping[int, Graph]
    mergeable: bool


def buckets(max_batch_size: int) -> tuple[int, ...]:
    """The powers of two below the maximum, and the maximum."""
    return (*(1 << power for power in range((max_batch_size - 1).bit_length())), max_batch_size)


def build_network(model: onnx.ModelProto, batch_sizes: Sequence[int]) -> Network:
    folded = fold_constants(model)
    inputs = {spec.name: _declared_dims(spec) for spec in folded.signature.inputs}
    leading = {dims[0] for dims in inputs.values()}
    mergeable = DYNAMIC in leading
    if not inputs or (mergeable and len(leading) > 1):
        raise UnsupportedModelError("its inputs do not share a batch axis", "dynamic_shape")
    if mergeable:
        # A batch size baked into a Reshape can fit one size, but not two.
        for probe in {1, 2} - set(batch_sizes):
            _graph(folded, inputs, probe)
    sizes = sorted(set(batch_sizes)) if mergeable else [max(leading)]
    graphs = {size: optimise(_graph(folded, inputs, size)) for size in sizes}
    first = graphs[sizes[0]]
    signature = Signature(_specs(first.inputs, mergeable), _specs(first.outputs, mergeable))
    return Network(signature, graphs, mergeable)


def _declared_dims(spec: TensorSpec) -> tuple[int, ...]:
    if spec.dims == ():
        raise UnsupportedModelError(f"the input {spec.name!r} is a scalar")
    if spec.dims is None or DYNAMIC in spec.dims[1:]:
        detail = f"the input {spec.name!r} has a dynamic axis other than the batch"
        raise UnsupportedModelError(detail, "dynamic_shape")
    return spec.dims


def _graph(model: FoldedModel, inputs: Mapping[str, tuple[int, ...]], batch: int) -> Graph:
    sized = {name: (batch if dims[0] == DYNAMIC else dims[0], *dims[1:]) for name, dims in inputs.items()}
    return import_graph(model, sized)


def _specs(ports: Sequence[Port], mergeable: bool) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(port.name, port.dtype, (DYNAMIC, *port.dims[1:]) if mergeable else port.dims)
        for port in ports
    )
