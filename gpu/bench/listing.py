"""A model at one shape as plain data, for the peer's process to rebuild. No pass has touched it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu.errors import UserError
from gpu.graph.importer import Importer
from gpu.graph.ir import InputShapes
from gpu.graph.network import Network
from gpu.graph.tensors import Array, Dims
from gpu.graph.values import OnHost, TensorSequence


@dataclass(frozen=True)
class ListedNode:
    op_type: str
    inputs: Sequence[str]
    attributes: Mapping[str, Any]
    outputs: Mapping[str, Dims]


@dataclass(frozen=True)
class Listing:
    """A model's nodes with their output shapes. Shape arithmetic is among the constants."""

    inputs: Mapping[str, Dims]
    constants: Mapping[str, Array]
    nodes: Sequence[ListedNode]
    outputs: Sequence[str]


def list_model(network: Network, shapes: InputShapes) -> Listing:
    importer, folded, nodes = Importer(network.folded), network.folded, []
    graph = importer.run(network.signature.inputs, shapes)
    known = {name: value for name, value in importer.values.items() if isinstance(value, np.ndarray)}
    for node in (node for node in folded.nodes if node.outputs[0] not in known):
        outputs = {}
        for name in filter(None, node.outputs):
            if isinstance(value := importer.values[name], OnHost | TensorSequence) or node.has_subgraphs:
                raise UserError(f"--against torch cannot rebuild the {node.op_type} node {node.name!r}")
            outputs[name] = value.shape
        nodes.append(ListedNode(node.op_type, node.inputs, node.attributes, outputs))
    read = {name for node in nodes for name in node.inputs} | set(folded.outputs)
    constants = {name: value for name, value in known.items() if name in read}
    return Listing({name: x.shape for name, x in graph.inputs.items()}, constants, nodes, folded.outputs)
