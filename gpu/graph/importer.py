"""The importer: a folded ONNX graph at concrete input shapes becomes a graph. Shape arithmetic folds away."""

import inspect
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from onnx import helper

from gpu.errors import InputError, ModelError, UnsupportedModelError
from gpu.graph import ir
from gpu.graph.builder import FLOATS, Argument, Builder, DType, Source, broadcast, require
from gpu.graph.constants import FoldedGraph, evaluate
from gpu.graph.control_flow import CONTROL_FLOW
from gpu.graph.functions import has_function_body
from gpu.graph.host import OnnxNode
from gpu.graph.onnx_file import TensorSpec
from gpu.graph.operators import find_operator
from gpu.graph.operators.indexing import scatter_nd
from gpu.graph.operators.quantized import apply_operator
from gpu.graph.tensors import Array, Buffer, Dims, Tensor
from gpu.graph.values import OnHost, StackedIndices, TensorSequence, Value, shape_of

_STRINGS = np.dtype(object)
_MIN_STACKED = 1 << 16


class Importer:
    """Imports one graph at one shape. `on_host` has the reason for each origin that must run there."""

    def __init__(self, folded: FoldedGraph, on_host: Mapping[str, str] | None = None) -> None:
        self._folded, self._forced, self.builder = folded, on_host or {}, Builder(folded.memo)
        self.values: ChainMap[str, Value] = ChainMap({}, dict(folded.constants))
        # The copy of each tensor that is on both the device and the host, by its source.
        self._transferred: dict[Tensor, Tensor] = {}
        self._stacked: dict[tuple[FoldedGraph, str], StackedIndices] = {}
        self._is_strict, self._caller = False, Source("", "")

    def run(self, inputs: Sequence[TensorSpec], shapes: ir.InputShapes) -> ir.Graph:
        """Imports the graph. Raises InputError, naming the node, if the model cannot take these shapes."""
        g = self.builder
        ports = {spec.name: self._input(spec, dims) for spec, dims in zip(inputs, shapes, strict=True)}
        self._add_nodes()
        outputs = {name: self._output(name) for name in self._folded.outputs}
        return ir.Graph(ports, tuple(g.nodes.values()), outputs, tuple(g.index_inputs))

    def operand(self, value: Value | None) -> Argument:
        g = self.builder
        if value is None or isinstance(value, TensorSequence):
            raise UnsupportedModelError("its input is no tensor")
        if not isinstance(value, OnHost):
            require(_fits_device(value.dtype), "its input is of a type for the host")
            return value
        source = value.tensor
        require(value.is_sized, ir.DEPENDS_ON_DATA)
        require(_fits_device(source.dtype) and source.size, "its input is empty, or of a type for the host")
        if source not in self._transferred:
            self._transferred[source] = y = g.new(source.shape, source.dtype, exact=True)
            g.emit(ir.Transfer(), {"x": source}, {"y": y}, "to_device")
        return self._transferred[source]

    def body(self, node: OnnxNode, attribute: str) -> FoldedGraph:
        return self._folded.branch(node, attribute)

    def call(
        self, body: FoldedGraph, arguments: Sequence[Value | None], is_strict: bool, is_function: bool = False
    ) -> list[Value]:
        g = self.builder
        outer = self._folded, self.values, self._is_strict, self._caller, g.source
        given = {name: x for name, x in zip(body.inputs, arguments, strict=False) if x is not None}
        self._folded, self.values = body, self.values.new_child({**body.own_constants, **given})
        self._is_strict, self._caller = (
            self._is_strict or is_strict,
            g.source if is_function else self._caller,
        )
        try:
            self._add_nodes()
            return [self._value(name) for name in body.outputs]
        finally:
            self._folded, self.values, self._is_strict, self._caller, g.source = outer

    def _input(self, spec: TensorSpec, dims: Dims) -> Tensor:
        g, dtype = self.builder, np.dtype(spec.dtype)
        if dtype == _STRINGS or 0 in dims:
            self.values[spec.name] = value = OnHost(g.on_host(spec.name, dtype, dims), is_sized=True)
            return value.tensor
        self.values[spec.name] = tensor = g.new(dims, dtype, exact=True)
        g.input_names[tensor.buffer] = tensor.buffer.name = spec.name
        return tensor

    def _output(self, name: str) -> Tensor:
        g, value = self.builder, self._value(name)
        g.source = Source(name, "Identity", name)
        if isinstance(value, OnHost | TensorSequence):
            return self._download(name, value)
        if isinstance(value, Tensor) or (value.size and value.dtype != _STRINGS):
            return g.copy(g.tensor(value), g.new(value.shape, value.dtype, exact=True), "unpack")
        return Tensor.dense(Buffer(0, value.dtype.name, value, name), value.shape, value.dtype)

    def _add_nodes(self) -> None:
        for node in self._folded.nodes:
            try:
                results = self._add_node(node)
            except InputError as error:
                raise InputError(f"at the {node.op_type} node {node.name!r}, {error}") from None
            self.values.update(results)
            for name, y in results.items() if len(self.values.maps) == 2 else ():
                if isinstance(y, Tensor) and y.dtype in FLOATS and not y.buffer.name and y.is_whole:
                    y.buffer.name = name

    def _add_node(self, node: OnnxNode) -> Mapping[str, Value]:
        if (scattered := self._scatter_at_stacked(node)) is not None:
            return {node.outputs[0]: scattered}
        values = {name: self._value(name) for name in node.reads}
        known = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        if node.is_standard and node.op_type == "Identity":
            return {node.outputs[0]: values[node.inputs[0]]}
        if node.op_type in ("Shape", "Size") and (dims := shape_of(values[node.inputs[0]])) is not None:
            part = dims[node.attributes.get("start") : node.attributes.get("end")]
            return {node.outputs[0]: np.array(math.prod(dims) if node.op_type == "Size" else part, np.int64)}
        if len(known) == len(values) and (folded := self._fold(node, known)) is not None:
            return folded
        self.builder.source = source = self._source(node)
        try:
            require(source.origin not in self._forced, self._forced.get(source.origin, ""))
            results = self._on_device(node, [values.get(name) for name in node.inputs])
            require(not any(node.outputs[len(results) :]), "its further outputs have no GPU kernel")
        except UnsupportedModelError as error:
            if self._is_strict:
                raise UnsupportedModelError(f"its {node.op_type} needs the host: {error}") from None
            return self._on_host(node, values, str(error))
        return dict(zip(node.outputs, results, strict=False))

    def _fold(self, node: OnnxNode, known: Mapping[str, Array]) -> Mapping[str, Array] | None:
        parts, name = [known[name] for name in node.inputs if name], node.outputs[0]
        if node.op_type == "Add" and name not in self._folded.usage.read_by_value:
            return {name: np.broadcast_to(np.zeros((), parts[0].dtype), broadcast(*(x.shape for x in parts)))}
        is_stack = node.op_type == "Concat" and node.attributes["axis"] == -1 and parts[0].shape[-1:] == (1,)
        if is_stack and parts[0].size >= _MIN_STACKED and len({x.shape for x in parts}) == 1:
            self._stacked[self._folded, name] = StackedIndices(tuple(parts))
            return {}
        return evaluate(node, known) or None

    def _scatter_at_stacked(self, node: OnnxNode) -> Tensor | None:
        if node.op_type != "ScatterND" or not (indices := self._stacked.get((self._folded, node.inputs[1]))):
            return None
        self.builder.source = source = self._source(node)
        with suppress(UnsupportedModelError):
            require(source.origin not in self._forced, "")
            x, updates = (self.operand(self._value(name)) for name in node.inputs[::2])
            return scatter_nd(self.builder, x, indices, updates, **node.attributes)
        return None

    def _source(self, node: OnnxNode) -> Source:
        usage, caller, origin = self._folded.usage, self._caller, next(filter(None, node.outputs), "")
        return Source(
            f"{caller.name}/{node.op_type}" if caller.name else node.name,
            caller.op_type or node.op_type,
            f"{caller.origin}/{origin}" if caller.name else origin,
            self._folded.opset,
            len(node.outputs),
            origin in usage.exact,
            origin not in usage.read_otherwise,
            self._folded.weight_parameters(node),
        )

    def _on_device(self, node: OnnxNode, inputs: Sequence[Value | None]) -> list[Value]:
        if node.is_standard and node.op_type in CONTROL_FLOW:
            return CONTROL_FLOW[node.op_type](self, node, inputs)
        operator = find_operator("" if node.is_standard else node.proto.domain, node.op_type)
        require(operator or has_function_body(node, self._folded.opset), "the operator has no GPU kernel")
        require(all(x.is_sized for x in inputs if isinstance(x, OnHost)), ir.DEPENDS_ON_DATA)
        operands = [None if value is None else self.operand(value) for value in inputs]
        if not operator:
            body = self._folded.function_body(
                node, [None if x is None else (x.dtype, x.ndim) for x in operands]
            )
            results = iter(self.call(body, [x for x in operands if x is not None], True, is_function=True))
            return [next(results) if name else np.empty(0) for name in node.outputs]
        if mismatch := _mismatch(operator, len(inputs), tuple(node.attributes)):
            raise UnsupportedModelError(mismatch)
        result = apply_operator(self.builder, node.op_type, operator, operands, node.attributes)
        return [
            OnHost(y, is_sized=False) if isinstance(y, Tensor) and y.buffer.host else y
            for y in (result if isinstance(result, list) else [result])
        ]

    def _on_host(self, node: OnnxNode, values: Mapping[str, Value], reason: str) -> dict[str, OnHost]:
        g = self.builder
        known = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        reads = {name: self._download(name, v) for name, v in values.items() if not isinstance(v, np.ndarray)}
        inferred = {}
        if all(shape_of(value) is not None for value in values.values()):
            inferred = node.infer({name: (x.dtype, x.shape) for name, x in reads.items()}, known)
        writes = {name: g.on_host(name, *inferred.get(name, (_STRINGS,))) for name in node.outputs if name}
        g.emit(ir.Host(node, known, reason), reads, writes)
        return {name: OnHost(y, name in inferred) for name, y in writes.items()}

    def _value(self, name: str) -> Value:
        with suppress(KeyError):
            return self.values[name]
        for (_, own), stacked in reversed(self._stacked.items()):
            if own == name:
                return np.concatenate(stacked.parts, -1)
        raise ModelError(f"nothing computes {name!r}")

    def _download(self, name: str, value: Tensor | OnHost | TensorSequence) -> Tensor:
        g = self.builder
        if isinstance(value, OnHost):
            return value.tensor
        if isinstance(value, TensorSequence):
            items = {f"{name}[{index}]": item for index, item in enumerate(value.items)}
            dtype = helper.np_dtype_to_tensor_dtype(value.dtype) if value.dtype else None
            proto = helper.make_node(
                "SequenceConstruct" if items else "SequenceEmpty", list(items), [name], dtype=dtype
            )
            return self._on_host(OnnxNode(proto, self._folded.opsets, {}), items, "it reads a sequence")[
                name
            ].tensor
        if value not in self._transferred:
            dense = g.copy(value, g.new(value.shape, value.dtype, exact=True), "unpack")
            self._transferred[value] = g.on_host(name, value.dtype, value.shape)
            g.emit(ir.Transfer(), {"x": dense}, {"y": self._transferred[value]}, "to_host")
        return self._transferred[value]


def _fits_device(dtype: DType) -> bool:
    return dtype in FLOATS or dtype.kind in "biu" or dtype == np.float64


@cache
def _mismatch(operator: Callable[..., Any], inputs: int, attributes: tuple[str, ...]) -> str | None:
    """Why an operator's function cannot be called with these, such as for an attribute that it lacks."""
    try:
        inspect.signature(operator).bind(*[None] * (1 + inputs), **dict.fromkeys(attributes))
    except TypeError as error:
        return str(error)
    return None
