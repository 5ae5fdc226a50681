"""From a folded ONNX model and concrete input shapes to a graph."""

import inspect
import itertools
from collections import ChainMap
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx

from gpu.errors import UnsupportedModelError
from gpu.graph.constants import STANDARD_DOMAINS, FoldedModel, evaluate, is_foldable
from gpu.graph.ir import Array, Graph, Node, Op, Pack, Port, Shape, Tensor, Unpack
from gpu.graph.onnx_file import TensorSpec
from gpu.graph.operators import OPERATORS, Compute, Operand, Value, require

# Before opset 7, operators broadcast by rules of their own.
_OLDEST_OPSET = 7
_FLOATS = ("float32", "float16")
_parameters = cache(inspect.signature)


def import_graph(model: FoldedModel, input_dims: Mapping[str, tuple[int, ...]]) -> Graph:
    """Raises UnsupportedModelError, naming the first node that has no GPU kernel."""
    require(model.opset >= _OLDEST_OPSET, f"opset {model.opset} is older than {_OLDEST_OPSET}")
    importer = _Importer(model)
    inputs = tuple(importer.add_input(spec, input_dims[spec.name]) for spec in model.signature.inputs)
    for node in model.nodes:
        try:
            importer.add_node(node)
        except UnsupportedModelError as error:
            name = node.name or node.output[0]
            raise UnsupportedModelError(
                f"the {node.op_type} node {name!r} has no GPU kernel: {error}"
            ) from None
    outputs = tuple(importer.add_output(spec) for spec in model.signature.outputs)
    return Graph(inputs, tuple(importer.nodes.values()), outputs)


class _Importer:
    def __init__(self, model: FoldedModel) -> None:
        self.model = model
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Value] = {}
        # Results of shape arithmetic. They change with the batch size, so only a Reshape may read them:
        # as a factor or a weight they would make one row's answer depend on the number of rows.
        self.sizes: dict[str, Array] = {}
        self.known = ChainMap(self.sizes, dict(model.constants))
        self.ids = itertools.count()

    def add_input(self, spec: TensorSpec, dims: tuple[int, ...]) -> Port:
        require(spec.dtype in _FLOATS, f"the input {spec.name!r} is {spec.dtype}, not a float")
        require(len(dims) in (2, 4), f"the input {spec.name!r} has {len(dims)} axes, not 2 or 4")
        port = Port(spec.name, dims, spec.dtype, self._tensor(dims))
        packed = self._emit(f"{spec.name}/pack", "Transpose", Pack(spec.dtype), (port.tensor,), dims)
        self.values[spec.name] = packed
        return port

    def add_output(self, spec: TensorSpec) -> Port:
        require(spec.name in self.values, f"the output {spec.name!r} is not computed from an input's values")
        require(spec.dtype in _FLOATS, f"the output {spec.name!r} is {spec.dtype}, not a float")
        value = self.values[spec.name]
        unpacked = self._emit(
            f"{spec.name}/unpack", "Transpose", Unpack(spec.dtype), (value.tensor,), value.dims
        )
        return Port(spec.name, value.dims, spec.dtype, unpacked.tensor)

    def add_node(self, node: onnx.NodeProto) -> None:
        require(node.domain in STANDARD_DOMAINS, f"it is from the domain {node.domain!r}")
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        if node.op_type == "Shape" and node.input[0] in self.values:
            dims = self.values[node.input[0]].dims[attributes.get("start") : attributes.get("end")]
            self.sizes[node.output[0]] = np.array(dims, np.int64)
        elif is_foldable(node, self.known):
            self.sizes.update(evaluate(node, self.known, self.model.opset))
        else:
            self.values[node.output[0]] = self._convert(node, attributes)

    def _convert(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> Value:
        require(node.op_type in OPERATORS, "the operator is not covered")
        require(node.op_type == "Dropout" or not any(node.output[1:]), "it has several outputs")
        operator = OPERATORS[node.op_type]
        operands = [self._operand(name, node) if name else None for name in node.input]
        try:
            _parameters(operator).bind(*operands, **attributes)
        except TypeError as error:
            raise UnsupportedModelError(str(error)) from error
        result = operator(*operands, **attributes)
        if not isinstance(result, Compute):
            return result
        inputs = tuple(value.tensor for value in result.inputs)
        return self._emit(node.name or node.output[0], node.op_type, result.op, inputs, tuple(result.dims))

    def _operand(self, name: str, node: onnx.NodeProto) -> Operand:
        if name in self.values:
            return self.values[name]
        require(name in self.known, f"nothing before it computes {name!r}")
        require(name not in self.sizes or node.op_type == "Reshape", "it computes with the input's size")
        return self.known[name]

    def _emit(
        self, name: str, op_type: str, op: Op, inputs: tuple[Tensor, ...], dims: tuple[int, ...]
    ) -> Value:
        while name in self.nodes:
            name += "'"
        self.nodes[name] = node = Node(name, op_type, op, inputs, self._tensor(dims))
        return Value(node.output, len(dims))

    def _tensor(self, dims: tuple[int, ...]) -> Tensor:
        require(min(dims) > 0, "its output is empty")
        return Tensor(next(self.ids), Shape(*(*dims, 1, 1)[:4]))


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
