"""Constant folding: all that depends neither on an input nor on its shape is computed once, on the host."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper

from gpu.errors import InputError, ModelError, UnsupportedModelError
from gpu.graph.host import STANDARD_DOMAINS, OnnxNode
from gpu.graph.tensors import Array

# Before opset 7, operators broadcast by rules of their own.
_OLDEST_OPSET = 7
_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


@dataclass(frozen=True, eq=False)
class FoldedGraph:
    """The nodes that depend on an input, and the values of everything else.

    `memo` keeps what the importer and the planner derive once for all shapes.
    """

    opsets: Sequence[onnx.OperatorSetIdProto]
    nodes: tuple[OnnxNode, ...]
    constants: Mapping[str, Array]
    outputs: tuple[str, ...]
    memo: dict[object, Any] = field(default_factory=dict)

    @property
    def opset(self) -> int:
        return _opset(self.opsets)

    def branch(self, node: OnnxNode, name: str) -> "FoldedGraph":
        if (node, name) not in self.memo:
            self.memo[node, name] = _fold(node.attributes[name], self.opsets, self.constants)
        branch: FoldedGraph = self.memo[node, name]
        return branch


def fold_constants(model: onnx.ModelProto) -> FoldedGraph:
    """Folds a model's constants. The result has copies, since any part would keep the whole file alive."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return _fold(model.graph, deepcopy(list(model.opset_import)), {})


def with_usable_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Converts a model from before the opsets that ONNX Runtime and the importer know."""
    if not 0 < (opset := _opset(model.opset_import)) < _OLDEST_OPSET:
        return model
    refusal = ModelError(f"its opset {opset} cannot be converted to {_OLDEST_OPSET}; export it again")
    # The converter can give a broadcast along a named axis the wrong shape.
    if any(
        {"axis", "broadcast"} <= {attribute.name for attribute in node.attribute} for node in model.graph.node
    ):
        raise refusal
    try:
        return onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    except Exception as error:  # the converter's errors share no narrower base
        raise refusal from error


def evaluate(node: OnnxNode, known: Mapping[str, Array]) -> dict[str, Array] | None:
    """The outputs of a node whose inputs are all known. None if they are no tensors, or are random."""
    if not node.is_standard or node.op_type in _RANDOM:
        return None
    if node.op_type == "Identity":
        return {node.outputs[0]: known[node.inputs[0]]}
    if node.op_type == "Constant" and "value" in node.attributes:
        return {node.outputs[0]: numpy_helper.to_array(node.attributes["value"])}
    outputs = node.run(known)
    return outputs if all(isinstance(value, np.ndarray) for value in outputs.values()) else None


def _fold(
    graph: onnx.GraphProto, opsets: Sequence[onnx.OperatorSetIdProto], outer: Mapping[str, Array]
) -> FoldedGraph:
    try:
        constants = dict(outer) | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    except (TypeError, ValueError) as error:
        raise UnsupportedModelError(f"a weight cannot be read: {error}") from error
    nodes = []
    for node in (OnnxNode(proto, opsets, constants) for proto in graph.node):
        values = None
        if all(name in constants for name in node.reads):
            with suppress(InputError, ModelError):
                values = evaluate(node, constants)
        if values is None:
            nodes.append(OnnxNode(deepcopy(node.proto), opsets, constants))
        constants.update(values or {})
    return FoldedGraph(opsets, tuple(nodes), constants, tuple(output.name for output in graph.output))


def _opset(opsets: Sequence[onnx.OperatorSetIdProto]) -> int:
    return max((use.version for use in opsets if use.domain in STANDARD_DOMAINS), default=0)
