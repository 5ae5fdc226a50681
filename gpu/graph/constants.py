"""Constant folding: all that depends neither on an input nor on its shape is computed once, on the host."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from gpu.errors import InputError, ModelError, UnsupportedModelError
from gpu.graph.functions import InputTypes, function_body, inline_functions
from gpu.graph.host import OnnxNode, standard_opset
from gpu.graph.tensors import Array
from gpu.graph.usage import Usage, find_usage

# Before opset 7, operators broadcast by rules of their own.
_OLDEST_OPSET = 7
_SAMPLED_ELEMENTS = 4096


@dataclass(frozen=True, eq=False)
class FoldedGraph:
    """The nodes that depend on an input, and the values of everything else.

    `memo` keeps what the importer and the planner derive once for all shapes. A subgraph's `constants`
    include those of the graphs around it, and its `own_constants` do not.
    """

    opsets: Sequence[onnx.OperatorSetIdProto]
    nodes: tuple[OnnxNode, ...]
    constants: Mapping[str, Array]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    memo: dict[object, Any] = field(default_factory=dict)
    own_constants: Mapping[str, Array] = field(default_factory=dict)
    dequantized: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)

    @cached_property
    def opset(self) -> int:
        return standard_opset(self.opsets)

    @cached_property
    def usage(self) -> Usage:
        return find_usage(self.nodes, self.outputs)

    @cached_property
    def is_quantized(self) -> bool:
        """Whether the file rounds some computed value to integers with a scale."""
        return any(node.op_type.startswith(("Quantize", "DynamicQuantize", "QLinear")) for node in self.nodes)

    @cached_property
    def weights_digest(self) -> str:
        """A digest of the values' names and of a sample of each constant. Plan stores hold it."""
        digest = hashlib.sha256("\n".join(name for node in self.nodes for name in node.outputs).encode())
        for name in sorted({name for node in self.nodes for name in node.reads if name in self.constants}):
            values = self.constants[name]
            if values.dtype.kind == "f":
                digest.update(values.flat[:: values.size // _SAMPLED_ELEMENTS + 1].tobytes())
        return digest.hexdigest()[:24]

    def weight_parameters(self, node: OnnxNode) -> tuple[Array, Array] | None:
        """The scale and the zero point, if a node's second input is a dequantised constant."""
        return self.dequantized.get(node.inputs[1]) if len(node.inputs) > 1 else None

    def branch(self, node: OnnxNode, name: str) -> "FoldedGraph":
        if (node, name) not in self.memo:
            graph = node.attributes[name]
            self.memo[node, name] = _fold(graph, self.opsets, self.constants, graph)
        branch: FoldedGraph = self.memo[node, name]
        return branch

    def function_body(self, node: OnnxNode, types: InputTypes) -> "FoldedGraph":
        key = node.proto.SerializeToString(), tuple(types)
        if key not in self.memo:
            graph = function_body(node, types, self.opsets)
            self.memo[key] = _fold(graph, self.opsets, {}, graph)
        body: FoldedGraph = self.memo[key]
        return body


def fold_constants(model: onnx.ModelProto) -> FoldedGraph:
    """Folds a model's constants. The result has copies, since any part would keep the whole file alive."""
    inlined = inline_functions(model) if model.functions else model
    opsets = {use.domain: use for function in model.functions for use in function.opset_import}
    opsets |= {use.domain: use for use in model.opset_import}
    return _fold(inlined.graph, deepcopy(list(opsets.values())), {}, model.graph)


def with_usable_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Converts a model from before the opsets that ONNX Runtime and the importer know."""
    if not 0 < (opset := standard_opset(model.opset_import)) < _OLDEST_OPSET:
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
    if not node.is_foldable:
        return None
    if node.op_type == "Identity":
        return {node.outputs[0]: known[node.inputs[0]]}
    if node.op_type == "Constant" and "value" in node.attributes:
        return {node.outputs[0]: numpy_helper.to_array(node.attributes["value"])}
    if node.op_type == "Constant" and "sparse_value" in node.attributes:
        return {node.outputs[0]: _dense(node.attributes["sparse_value"])}
    if (view := _as_view(node, known)) is not None:
        return {node.outputs[0]: view}
    outputs = node.run(known)
    return outputs if all(isinstance(value, np.ndarray) for value in outputs.values()) else None


def _as_view(node: OnnxNode, known: Mapping[str, Array]) -> Array | None:
    """The result of an Expand or an Unsqueeze, which takes no memory however large it is."""
    if node.op_type in ("Expand", "Unsqueeze") and len(node.inputs) == 2:
        x, listed = known[node.inputs[0]], tuple(known[node.inputs[1]].ravel().tolist())
        with suppress(ValueError):  # ONNX Runtime then words the error
            if node.op_type == "Unsqueeze":
                return np.expand_dims(x, listed)
            return np.broadcast_to(x, np.broadcast_shapes(x.shape, listed))
    return None


def _fold(
    graph: onnx.GraphProto,
    opsets: Sequence[onnx.OperatorSetIdProto],
    outer: Mapping[str, Array],
    weights: onnx.GraphProto,
) -> FoldedGraph:
    """Folds a graph that has the initializers of `weights`, inside a scope with `outer` constants."""
    try:
        own = {tensor.name: numpy_helper.to_array(tensor) for tensor in weights.initializer}
        own |= {tensor.values.name: _dense(tensor) for tensor in weights.sparse_initializer}
    except (TypeError, ValueError, IndexError) as error:
        raise UnsupportedModelError(f"a weight cannot be read: {error}") from error
    inputs = tuple(value.name for value in graph.input)
    hidden = {*inputs, *(name for node in graph.node for name in node.output)}
    constants = {name: value for name, value in outer.items() if name not in hidden} | own
    nodes, dequantized = [], dict[str, tuple[Array, Array]]()
    for node in (OnnxNode(proto, opsets, constants) for proto in graph.node):
        values = None
        if all(name in constants for name in node.reads):
            with suppress(InputError, ModelError):
                values = evaluate(node, constants)
        if values is None:
            nodes.append(OnnxNode(deepcopy(node.proto), opsets, constants))
        elif node.op_type == "DequantizeLinear":
            x, scale, *zero = (constants[name] for name in node.inputs if name)
            dequantized[node.outputs[0]] = scale, zero[0] if zero else np.zeros((), x.dtype)
        elif node.op_type in ("Cast", "Identity", "Reshape", "Transpose") and node.inputs[0] in dequantized:
            dequantized[node.outputs[0]] = dequantized[node.inputs[0]]
        constants.update(values or {})
        own.update(values or {})
    outputs = tuple(output.name for output in graph.output)
    return FoldedGraph(
        opsets, tuple(nodes), constants, inputs, outputs, own_constants=own, dequantized=dequantized
    )


def _dense(sparse: onnx.SparseTensorProto) -> Array:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    (dense if indices.ndim == 2 else dense.reshape(-1))[
        tuple(indices.T) if indices.ndim == 2 else indices
    ] = values
    return dense
