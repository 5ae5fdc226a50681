"""If, Loop, Scan and sequences, unrolled where their conditions, counts and positions are known at planning.

Each function takes the importer, the node and its inputs, and returns its outputs. As an operator does, it
calls `require` for what must stay on the host.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from onnx import TensorProto, helper

from gpu.errors import UnsupportedModelError
from gpu.graph.builder import Argument, Builder, axis_of, fits, require
from gpu.graph.constants import FoldedGraph
from gpu.graph.host import OnnxNode
from gpu.graph.operators.movement import concat
from gpu.graph.tensors import Array, Tensor
from gpu.graph.values import TensorSequence, Value

MAX_ITERATIONS = 256
_TOO_LONG = f"it has more than {MAX_ITERATIONS} iterations"

_Inputs = Sequence[Value | None]


class Scope(Protocol):
    """What the importer offers to these functions."""

    builder: Builder

    def operand(self, value: Value | None) -> Argument:
        """A value as a constant or a tensor on the device."""

    def body(self, node: OnnxNode, attribute: str) -> FoldedGraph:
        """One of a node's subgraphs."""

    def call(self, body: FoldedGraph, arguments: _Inputs, is_strict: bool) -> list[Value]:
        """Imports a subgraph. If it `is_strict`, a node that needs the host raises UnsupportedModelError."""


def _if(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    is_true = _known(inputs[0], "condition").all()
    return scope.call(scope.body(node, "then_branch" if is_true else "else_branch"), (), is_strict=False)


def _loop(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    body, (count, condition, *carried) = scope.body(node, "body"), inputs
    limit = MAX_ITERATIONS + 1 if count is None else _known(count, "count").item()
    condition = np.array(True) if condition is None else condition
    scanned: list[list[Value]] = []
    while len(scanned) < limit and _known(condition, "condition").all():
        require(len(scanned) < MAX_ITERATIONS, _TOO_LONG)
        condition, *results = _iterate(scope, body, [np.array(len(scanned), np.int64), condition, *carried])
        carried[:] = results[: len(carried)]
        scanned.append(results[len(carried) :])
    stacked = [_stack(scope, parts, 0) for parts in zip(*scanned, strict=True)]
    return [*(value for value in carried if value is not None), *stacked]


def _scan(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    require(scope.builder.source.opset >= 9, "it is of opset 8")
    body, states = scope.body(node, "body"), len(inputs) - node.attributes["num_scan_inputs"]

    def setting(name: str, index: int) -> int:
        return int(node.attributes[name][index]) if name in node.attributes else 0

    sliced = [
        _unbind(scope, x, setting("scan_input_axes", i))[:: -1 if setting("scan_input_directions", i) else 1]
        for i, x in enumerate(inputs[states:])
    ]
    fits(len(set(map(len, sliced))) == 1, "its inputs differ in length")
    results: list[Value] = [value for value in inputs[:states] if value is not None]
    scanned = []
    for slices in zip(*sliced, strict=True):
        results = _iterate(scope, body, [*results[:states], *slices])
        scanned.append(results[states:])
    return results[:states] + [
        _stack(
            scope, parts[:: -1 if setting("scan_output_directions", i) else 1], setting("scan_output_axes", i)
        )
        for i, parts in enumerate(zip(*scanned, strict=True))
    ]


def _sequence_empty(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    return [
        TensorSequence((), helper.tensor_dtype_to_np_dtype(node.attributes.get("dtype", TensorProto.FLOAT)))
    ]


def _sequence_construct(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    return [TensorSequence(tuple(value for value in inputs if value is not None))]


def _sequence_length(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    return [np.array(len(_items(inputs[0])), np.int64)]


def _sequence_at(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    items = _items(inputs[0])
    return [items[_position(inputs[1:], len(items), len(items) - 1)]]


def _sequence_insert(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    items = _items(inputs[0])
    at = _position(inputs[2:], len(items), len(items))
    return _sequence_construct(scope, node, [*items[:at], inputs[1], *items[at:]])


def _sequence_erase(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    items = _items(inputs[0])
    at = _position(inputs[1:], len(items), len(items) - 1)
    return [TensorSequence(items[:at] + items[at + 1 :])]


def _split_to_sequence(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    x, split = scope.operand(inputs[0]), inputs[1] if inputs[1:] else None
    axis = axis_of(x, node.attributes.get("axis", 0))
    if split is None and not node.attributes.get("keepdims", 1):
        return [TensorSequence(tuple(_unbind(scope, x, axis)))]
    sizes, length = np.array(1) if split is None else _known(split, "split"), x.shape[axis]
    require(sizes.size and sizes.min() > 0, "a part is empty")
    fits(not sizes.ndim or sizes.sum() == length, f"its parts do not add up to {length}")
    ends = np.cumsum(sizes).tolist() if sizes.ndim else [*range(int(sizes), length, int(sizes)), length]
    require(len(ends) <= MAX_ITERATIONS, _TOO_LONG)
    return [TensorSequence(tuple(_part(x, axis, *span) for span in zip([0, *ends], ends, strict=False)))]


def _concat_from_sequence(scope: Scope, node: OnnxNode, inputs: _Inputs) -> list[Value]:
    items, axis = _items(inputs[0]), node.attributes["axis"]
    fits(items, "its sequence is empty")
    if node.attributes.get("new_axis"):
        return [_stack(scope, items, axis)]
    return [_concat(scope, [scope.operand(item) for item in items], axis)]


CONTROL_FLOW: Mapping[str, Callable[[Scope, OnnxNode, _Inputs], list[Value]]] = {
    "ConcatFromSequence": _concat_from_sequence,
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceAt": _sequence_at,
    "SequenceConstruct": _sequence_construct,
    "SequenceEmpty": _sequence_empty,
    "SequenceErase": _sequence_erase,
    "SequenceInsert": _sequence_insert,
    "SequenceLength": _sequence_length,
    "SplitToSequence": _split_to_sequence,
}


def _iterate(scope: Scope, body: FoldedGraph, arguments: _Inputs) -> list[Value]:
    """One iteration. Only a body with a convolution is worth a trip to the host in each."""
    return scope.call(body, arguments, is_strict=not any("Conv" in node.op_type for node in body.nodes))


def _known(value: Value | None, what: str) -> Array:
    if not isinstance(value, np.ndarray):
        raise UnsupportedModelError(f"its {what} depends on the data")
    return value


def _items(value: Value | None) -> tuple[Value, ...]:
    if not isinstance(value, TensorSequence):
        raise UnsupportedModelError("its sequence's length depends on the data")
    return value.items


def _position(given: _Inputs, length: int, last: int) -> int:
    at = int(_known(given[0], "position").item()) if given and given[0] is not None else last
    fits(-length <= at <= last and last >= 0, f"a sequence of {length} has no position {at}")
    return at + length if at < 0 else at


def _part(x: Argument, axis: int, start: int, end: int) -> Argument:
    return x.sliced(axis, range(start, end)) if isinstance(x, Tensor) else x.take(range(start, end), axis)


def _reshape(scope: Scope, x: Argument, shape: Sequence[int]) -> Argument:
    return scope.builder.reshape(x, shape) if isinstance(x, Tensor) else x.reshape(shape)


def _unbind(scope: Scope, value: Value | None, axis: int) -> list[Argument]:
    x = scope.operand(value)
    axis = axis_of(x, axis)
    require(x.shape[axis] <= MAX_ITERATIONS, _TOO_LONG)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [_reshape(scope, _part(x, axis, i, i + 1), shape) for i in range(x.shape[axis])]


def _stack(scope: Scope, values: Sequence[Value], axis: int) -> Argument:
    parts = [scope.operand(value) for value in values]
    axis = axis_of(parts[0], axis, added=1)
    return _concat(scope, [_reshape(scope, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def _concat(scope: Scope, parts: Sequence[Argument], axis: int) -> Argument:
    known = [x for x in parts if not isinstance(x, Tensor)]
    return (
        np.concatenate(known, axis) if len(known) == len(parts) else concat(scope.builder, *parts, axis=axis)
    )
