"""ONNX Runtime's values inside a model, and variants of the model that give those values as outputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu.graph.constants import FoldedGraph
from gpu.graph.host import RANDOM, OnnxNode
from gpu.graph.onnx_file import all_nodes
from gpu.graph.probe import Tensors, distance
from gpu.graph.usage import is_discrete

_SELECTING = {
    "ArgMax",
    "ArgMin",
    "Compress",
    "Hardmax",
    "NonMaxSuppression",
    "NonZero",
    "Sign",
    "TopK",
    "Unique",
}
# A detector finds nothing in noise. Its scores are then all but 0, and their relative error means nothing.
_MIN_SIGMOID = 0.05


def trace(folded: FoldedGraph, inputs: Tensors, wanted: Collection[str]) -> dict[str, Any]:
    """The wanted values, from running the nodes one by one. No other value or session is kept."""
    last_readers = {name: node for node in folded.nodes for name in node.reads}
    values: dict[str, Any] = {**folded.constants, **inputs}
    for node in ancestors(folded.nodes, wanted):
        values |= OnnxNode(node.proto, folded.opsets, folded.constants).run(values)
        for name in (name for name in node.reads if last_readers[name] is node and name not in wanted):
            del values[name]
    return {name: values[name] for name in wanted}


def ancestors(nodes: Sequence[OnnxNode], names: Collection[str]) -> list[OnnxNode]:
    """The nodes that these values need, in order."""
    needed, found = set(names), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            found.append(node)
    return found[::-1]


def needed_decisions(folded: FoldedGraph) -> list[OnnxNode]:
    needed = set(ancestors(folded.nodes, folded.outputs))
    return [node for node in _decisions(folded) if node in needed]


def compared_values(folded: FoldedGraph) -> list[str]:
    """The outputs and the values behind each decision, by which two runs are compared."""
    decisions = needed_decisions(folded)
    names = [*(name for node in decisions for name in node.reads), *folded.outputs]
    known = {*folded.constants, *(name for node in decisions for name in node.outputs)}
    return [name for name in dict.fromkeys(names) if name not in known]


def output_errors(folded: FoldedGraph, actual: Tensors, expected: Tensors) -> dict[str, float]:
    sigmoids = {node.outputs[0] for node in folded.nodes if node.op_type == "Sigmoid"}
    return {
        name: distance(y, expected[name], _MIN_SIGMOID * (name in sigmoids)) for name, y in actual.items()
    }


def _decisions(folded: FoldedGraph) -> list[OnnxNode]:
    """The nodes whose outputs can change wholly with a rounding error in the data, or are random."""
    from_data, found = set(folded.inputs), []
    for node in folded.nodes:
        kinds = {inner.op_type for inner in all_nodes([node.proto])}
        has_data = node.op_type not in ("Shape", "Size") and not from_data.isdisjoint(node.reads)
        if kinds & RANDOM or (has_data and (is_discrete(node) or kinds & _SELECTING)):
            found.append(node)
        from_data.update(node.outputs if has_data else ())
    return found


def variant(folded: FoldedGraph, fixed: Mapping[str, Any], outputs: Collection[str]) -> FoldedGraph:
    """The graph with other outputs, in which the nodes that compute the `fixed` values are constants."""
    kept = [node for node in folded.nodes if fixed.keys().isdisjoint(node.outputs)]
    constants = {**folded.constants, **fixed}
    return replace(folded, nodes=tuple(ancestors(kept, outputs)), constants=constants, outputs=tuple(outputs))


def floats(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: x for name, x in values.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size
    }
