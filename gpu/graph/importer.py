"""The importer: a folded ONNX graph at concrete input shapes becomes a graph. Shape arithmetic folds away."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from gpu.errors import InputError, ModelError, UnsupportedModelError
from gpu.graph import ir
from gpu.graph.builder import FLOATS, Argument, Builder, DType, require
from gpu.graph.constants import FoldedGraph, evaluate
from gpu.graph.host import OnnxNode
from gpu.graph.onnx_file import TensorSpec
from gpu.graph.operators import OPERATORS
from gpu.graph.tensors import Array, Buffer, Dims, Tensor

_STRINGS = np.dtype(object)


@dataclass(frozen=True, eq=False)
class OnHost:
    """A value that the host computes. If its shape depends on the data, it stays there, as do its readers."""

    tensor: Tensor
    is_sized: bool

    @classmethod
    def named(cls, name: str, dtype: DType = _STRINGS, shape: Dims | None = None) -> "OnHost":
        return cls(Tensor.dense(Buffer(0, dtype.name, host=name), shape or (), dtype), shape is not None)


Value = Tensor | Array | OnHost


class Importer:
    def __init__(self, folded: FoldedGraph) -> None:
        self._folded, self._builder = folded, Builder(folded.opset, folded.memo)
        self.values: dict[str, Value] = dict(folded.constants)
        self._transferred: dict[str, Tensor] = {}

    def run(self, inputs: Sequence[TensorSpec], shapes: ir.InputShapes) -> ir.Graph:
        """Imports the graph. Raises InputError, naming the node, if the model cannot take these shapes."""
        ports = {spec.name: self._input(spec, dims) for spec, dims in zip(inputs, shapes, strict=True)}
        self._add_nodes(self._folded)
        outputs = {name: self._output(name) for name in self._folded.outputs}
        return ir.Graph(ports, tuple(self._builder.nodes.values()), outputs)

    def _input(self, spec: TensorSpec, dims: Dims) -> Tensor:
        dtype = np.dtype(spec.dtype)
        if dtype == _STRINGS or 0 in dims:
            self.values[spec.name] = value = OnHost.named(spec.name, dtype, dims)
            return value.tensor
        self.values[spec.name] = tensor = self._builder.new(dims, dtype, exact=True)
        return tensor

    def _output(self, name: str) -> Tensor:
        g, value = self._builder, self._value(name)
        g.name, g.op_type = name, "Identity"
        if isinstance(value, OnHost):
            return value.tensor
        if isinstance(value, Tensor) or (value.size and value.dtype != _STRINGS):
            return g.copy(g.tensor(value), g.new(value.shape, value.dtype, exact=True), "unpack")
        return Tensor.dense(Buffer(0, value.dtype.name, value, name), value.shape, value.dtype)

    def _add_nodes(self, folded: FoldedGraph) -> None:
        for node in folded.nodes:
            try:
                self._add_node(node, folded)
            except InputError as error:
                raise InputError(f"at the {node.op_type} node {node.name!r}, {error}") from None

    def _add_node(self, node: OnnxNode, folded: FoldedGraph) -> None:
        g, values = self._builder, {name: self._value(name) for name in node.reads}
        g.name, g.op_type, g.outputs = node.name, node.op_type, len(node.outputs)
        known = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        if node.op_type == "If" and node.inputs[0] in known:
            branch = folded.branch(node, "then_branch" if known[node.inputs[0]].all() else "else_branch")
            self.values.update(branch.constants)
            self._add_nodes(branch)
            self.values.update(zip(node.outputs, map(self._value, branch.outputs), strict=True))
        elif node.op_type in ("Shape", "Size") and (dims := _shape(values[node.inputs[0]])) is not None:
            part = dims[node.attributes.get("start") : node.attributes.get("end")]
            self.values[node.outputs[0]] = np.array(
                math.prod(dims) if node.op_type == "Size" else part, np.int64
            )
        elif len(known) == len(values) and (results := evaluate(node, known)):
            self.values.update(results)
        else:
            try:
                self._on_device(node)
            except UnsupportedModelError as error:
                self._on_host(node, values, known, str(error))

    def _on_device(self, node: OnnxNode) -> None:
        require(node.is_standard and node.op_type in OPERATORS, "the operator has no GPU kernel")
        if mismatch := _mismatch(node.op_type, len(node.inputs), tuple(node.attributes)):
            raise UnsupportedModelError(mismatch)
        operands = [self._operand(name) if name else None for name in node.inputs]
        result = OPERATORS[node.op_type](self._builder, *operands, **node.attributes)
        results = result if isinstance(result, list) else [result]
        require(not any(node.outputs[len(results) :]), "its further outputs have no GPU kernel")
        self.values.update(zip(node.outputs, results, strict=False))

    def _on_host(
        self, node: OnnxNode, values: Mapping[str, Value], known: Mapping[str, Array], reason: str
    ) -> None:
        reads = {name: self._download(name, v) for name, v in values.items() if not isinstance(v, np.ndarray)}
        inferred = {}
        if all(_shape(value) is not None for value in values.values()):
            inferred = node.infer({name: (x.dtype, x.shape) for name, x in reads.items()}, known)
        outputs = {name: OnHost.named(name, *inferred.get(name, ())) for name in node.outputs if name}
        self.values.update(outputs)
        self._builder.emit(
            ir.Host(node, known, reason), reads, {name: y.tensor for name, y in outputs.items()}
        )

    def _value(self, name: str) -> Value:
        if name not in self.values:
            raise ModelError(f"nothing computes {name!r} before it is read")
        return self.values[name]

    def _operand(self, name: str) -> Argument:
        g, value = self._builder, self.values[name]
        if not isinstance(value, OnHost):
            require(_fits_device(value.dtype), "its input is of a type for the host")
            return value
        source = value.tensor
        require(value.is_sized, "its input's shape depends on the data")
        require(_fits_device(source.dtype) and source.size, "its input is empty, or of a type for the host")
        if name not in self._transferred:
            self._transferred[name] = y = g.new(source.shape, source.dtype, exact=True)
            g.emit(ir.Transfer(), {"x": source}, {"y": y}, "to_device")
        return self._transferred[name]

    def _download(self, name: str, value: Tensor | OnHost) -> Tensor:
        if isinstance(value, OnHost):
            return value.tensor
        if name not in self._transferred:
            g = self._builder
            dense = g.copy(value, g.new(value.shape, value.dtype, exact=True), "unpack")
            self._transferred[name] = OnHost.named(name, value.dtype, value.shape).tensor
            g.emit(ir.Transfer(), {"x": dense}, {"y": self._transferred[name]}, "to_host")
        return self._transferred[name]


def _shape(value: Value) -> Dims | None:
    if isinstance(value, OnHost):
        return value.tensor.shape if value.is_sized else None
    return value.shape


def _fits_device(dtype: DType) -> bool:
    return dtype in FLOATS or dtype.kind in "biu" or dtype == np.float64


@cache
def _mismatch(op_type: str, inputs: int, attributes: tuple[str, ...]) -> str | None:
    """Why an operator's function cannot be called with these, such as for an attribute that it lacks."""
    try:
        inspect.signature(OPERATORS[op_type]).bind(*[None] * (1 + inputs), **dict.fromkeys(attributes))
    except TypeError as error:
        return str(error)
    return None
