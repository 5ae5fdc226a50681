"""Rewrites a model that was exported for one row, so that it takes any number.

Such a file has its batch size baked into constants, such as a Reshape's shape. The rewrite follows the batch
through the graph, by inferring every shape for one row and for several, and edits the constants that it
meets. With one row, each node computes what it did before. The probe must still show independent rows.
"""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpu.errors import InputError, ModelError, UnsupportedModelError
from gpu.graph.constants import FoldedGraph, evaluate, fold_constants
from gpu.graph.host import OnnxNode
from gpu.graph.onnx_file import TensorSpec, signature
from gpu.graph.tensors import Array, Dims

_ROWS = 3
_PREFIX = "convserve.batch/"
# The operators that do not broadcast a constant over the rows, and the inputs that may be one.
_NEEDS_ROWS = {
    "Concat": slice(None),
    "GridSample": slice(2),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), slice(5, 7)),
}
# Their `axis` does not say along what they combine values.
_KEEPS_ROWS_APART = ("Flatten", "QuantizeLinear", "DequantizeLinear")


class DynamicBatchModel(NamedTuple):
    """A rewritten model, and the elements of its largest tensor for one row."""

    model: onnx.ModelProto
    row_elements: int


class _Batched(NamedTuple):
    """A tensor's type and its shape for one row. The rows lie along `axis`, repeated `before` times."""

    dtype: np.dtype[Any]
    dims: Dims
    axis: int
    before: int = 1

    def with_rows(self, rows: int) -> Dims:
        return tuple(size * rows if axis == self.axis else size for axis, size in enumerate(self.dims))


class _LostBatchError(Exception):
    """A node mixes the rows, or they are in no one axis of its output."""


def with_dynamic_batch(model: onnx.ModelProto) -> DynamicBatchModel | None:
    """The model with a dynamic first axis. None unless its inputs have fixed shapes that start with 1, and
    every tensor keeps the rows apart."""
    specs = signature(model).inputs
    if not specs or not all(
        x.dims and x.dims[0] == 1 and min(x.dims) > 0 and x.dtype != "object" for x in specs
    ):
        return None
    try:
        rewriter = _Rewriter(fold_constants(model), specs)
        replacements = {node.outputs: rewriter.rewrite(node) for node in rewriter.folded.nodes}
    except (_LostBatchError, InputError, ModelError, UnsupportedModelError):
        return None
    outputs = [rewriter.tensors.get(name) for name in rewriter.folded.outputs]
    if model.functions or not all(y and y.axis == 0 and y.dims[0] == 1 for y in outputs):
        return None
    graph = (result := deepcopy(model)).graph
    nodes = [new for node in model.graph.node for new in replacements.get(tuple(node.output), [node])]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    for value in (*graph.input, *graph.output):
        if value.name in rewriter.tensors and (dims := value.type.tensor_type.shape.dim):
            dims[0].dim_param = "batch"
    return DynamicBatchModel(result, max(math.prod(x.dims) for x in rewriter.tensors.values()))


class _Rewriter:
    """Takes a graph's nodes in order. What the file computes from shapes becomes a constant for one row."""

    def __init__(self, folded: FoldedGraph, inputs: Sequence[TensorSpec]) -> None:
        self.folded, self._known = folded, dict(folded.constants)
        self.tensors = {x.name: _Batched(np.dtype(x.dtype), x.dims or (), 0) for x in inputs}
        self._first_input, self._added, self._names = inputs[0].name, list[onnx.NodeProto](), 0

    def rewrite(self, node: OnnxNode) -> list[onnx.NodeProto]:
        """The nodes that take this one's place."""
        if self.tensors.keys().isdisjoint(node.reads):
            if (values := evaluate(node, self._known)) is None:
                raise _LostBatchError
            self._known |= values
            return [node.proto]
        if node.is_standard and node.op_type in ("Shape", "Size"):
            dims, attributes = self.tensors[node.inputs[0]].dims, node.attributes
            listed = dims[attributes.get("start", 0) : attributes.get("end")]
            value = np.array(listed if node.op_type == "Shape" else math.prod(dims), np.int64)
            self._known[node.outputs[0]] = value
            return [_constant(node.outputs[0], value)]
        if node.is_standard and node.op_type == "Gather" and self._mixes_rows(node):
            return self._gather_in_each_row(node)
        if node.has_subgraphs or self._mixes_rows(node):
            raise _LostBatchError
        alone, self._added = self._shapes(node, 1), []
        first = next(self.tensors[name] for name in node.inputs if name in self.tensors)
        edited, before = deepcopy(node.proto), None
        if node.is_standard and node.op_type == "Reshape":
            axis, before = _reshaped(first, dims := alone[node.outputs[0]][1])
            edited.input[1] = self._constant([*dims[:axis], -1, *dims[axis + 1 :]])
        elif node.is_standard:
            for index, name in self._edits(node, first):
                edited.input[index] = name
        together = self._shapes(
            OnnxNode(edited, self.folded.opsets, self._known) if self._added else node, _ROWS
        )
        for name, (dtype, dims) in alone.items():
            choices = (_Batched(dtype, dims, axis) for axis in range(len(dims)))
            if 0 in dims or not (
                y := next((y for y in choices if y.with_rows(_ROWS) == together[name][1]), None)
            ):
                raise _LostBatchError
            inherited = first.before if dims[y.axis] == first.dims[first.axis] else 1
            self.tensors[name] = y._replace(before=before or inherited)
        return [*self._added, edited]

    def _gather_in_each_row(self, node: OnnxNode) -> list[onnx.NodeProto]:
        """A Gather from an axis that the rows were flattened into, as PyTorch's as_strided is exported."""
        x, indices = self.tensors[node.inputs[0]], self._known.get(node.inputs[1])
        if indices is None or not indices.ndim or x.before > 1:
            raise _LostBatchError
        ahead, behind, self._added = x.dims[: x.axis], x.dims[x.axis + 1 :], []
        apart = self._add("Reshape", [node.inputs[0], self._constant([*ahead, -1, *x.dims[x.axis :]])])
        gathered, shape = self._new_name(), self._constant([*ahead, -1, *indices.shape[1:], *behind])
        self.tensors[node.outputs[0]] = x._replace(dims=(*ahead, *indices.shape, *behind))
        return [
            *self._added,
            helper.make_node("Gather", [apart, node.inputs[1]], [gathered], node.name, axis=x.axis + 1),
            helper.make_node("Reshape", [gathered, shape], node.outputs),
        ]

    def _mixes_rows(self, node: OnnxNode) -> bool:
        x, axis = (
            self.tensors.get(node.inputs[0]),
            node.attributes.get("axis", 0 if node.op_type == "Gather" else None),
        )
        return bool(
            x and axis is not None and node.op_type not in _KEEPS_ROWS_APART and axis % len(x.dims) == x.axis
        )

    def _edits(self, node: OnnxNode, first: _Batched) -> Iterator[tuple[int, str]]:
        """The inputs to replace, by index. `first` is the first input that has rows."""
        known = {index: self._known[name] for index, name in enumerate(node.inputs) if name in self._known}
        if node.op_type == "Resize" and 3 in known and len(known[3]) == len(first.dims):
            yield 3, self._times_rows(known[3], first.axis)
        elif node.op_type == "Expand" and 1 in known:
            shape, axis = known[1].copy(), first.axis - len(first.dims)
            if len(shape) >= -axis and shape[axis] == first.dims[axis]:
                shape[axis] = 1
                yield 1, self._constant(shape)
        elif node.op_type == "Slice" and 2 in known and first.dims[first.axis] == 1:
            on_rows = known.get(3, np.arange(len(known[2]))) % len(first.dims) == first.axis
            if on_rows.any():
                yield 2, self._constant(np.where(on_rows, np.iinfo(np.int32).max, known[2]), known[2].dtype)
        for index in range(len(node.inputs))[_NEEDS_ROWS.get(node.op_type, slice(0))]:
            if index in known and known[index].shape[first.axis : first.axis + 1] == (1,):
                rows = self._times_rows(np.ones(known[index].ndim, np.int64), first.axis)
                repeated = np.repeat(known[index], _ROWS, first.axis)
                yield index, self._add("Expand", [node.inputs[index], rows], repeated)

    def _times_rows(self, values: Array, index: int) -> str:
        """A list of integers, of which one is multiplied by the number of rows."""
        shape, is_scaled = self._add("Shape", [self._first_input]), np.arange(len(values)) == index
        rows = self._add("Gather", [shape, self._constant([0])])
        scaled = self._add("Mul", [rows, self._constant(values * is_scaled)])
        return self._add("Add", [scaled, self._constant(values * ~is_scaled)], values * _ROWS**is_scaled)

    def _constant(self, values: Any, dtype: Any = np.int64) -> str:
        self._known[name := self._new_name()] = np.array(values, dtype)
        self._added.append(_constant(name, self._known[name]))
        return name

    def _add(self, op_type: str, inputs: list[str], value: Array | None = None) -> str:
        """Adds a node, whose output has that `value` for several rows."""
        self._added.append(helper.make_node(op_type, inputs, [name := self._new_name()]))
        if value is not None:
            self._known[name] = value
        return name

    def _new_name(self) -> str:
        self._names += 1
        return f"{_PREFIX}{self._names}"

    def _shapes(self, node: OnnxNode, rows: int) -> dict[str, tuple[np.dtype[Any], Dims]]:
        """The types and shapes of a node's outputs. One of ONNX Runtime's own operators is run on zeros."""
        known = {name: self._known[name] for name in node.reads if name not in self.tensors}
        tensors = {name: (x.dtype, x.with_rows(rows)) for name in node.reads if (x := self.tensors.get(name))}
        if node.is_standard:
            found = node.infer(tensors, known)
        else:
            outputs = node.run(
                known | {name: np.zeros(dims, dtype) for name, (dtype, dims) in tensors.items()}
            )
            found = {name: (y.dtype, y.shape) for name, y in outputs.items() if isinstance(y, np.ndarray)}
        if found.keys() != set(filter(None, node.outputs)):
            raise _LostBatchError
        return found


def _reshaped(x: _Batched, dims: Dims) -> tuple[int, int]:
    """The axis of a reshaped tensor that the rows lie in, and how often they repeat there.

    Rows that fall between two axes get an axis of length 1 if there is one. Otherwise they lead the second,
    as for an attention's heads, unless that is a last axis of features.
    """
    ahead = math.prod(x.dims[: x.axis]) * x.before
    starts = [math.prod(dims[:axis]) for axis in range(len(dims))]
    leading = [axis for axis, start in enumerate(starts) if start == ahead]
    if leading and (dims[leading[0]] == 1 or leading[0] < len(dims) - 1 or ahead == 1):
        return leading[0], 1
    for axis, start in enumerate(starts):
        if start < ahead and ahead % start == 0 and start * dims[axis] % ahead == 0:
            return axis, ahead // start
    raise _LostBatchError


def _constant(name: str, value: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
