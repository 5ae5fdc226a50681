"""The builder that operators add their nodes to."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from gpu.errors import InputError, UnsupportedModelError
from gpu.graph import ir
from gpu.graph.formula import COPY, bind, parse
from gpu.graph.tensors import CHANNELS_LAST, Array, Buffer, Dims, Tensor

# A tensor depends on the model's input; an array is constant.
Argument = Tensor | Array
Ints = Sequence[int]
DType = np.dtype[Any]
_Value = TypeVar("_Value")

FLOAT32, BOOL, INT64 = np.dtype(np.float32), np.dtype(np.bool_), np.dtype(np.int64)
# These are computed in float32, whatever the file says.
FLOATS = (FLOAT32, np.dtype(np.float16))


def require(condition: object, otherwise: str) -> None:
    """Sends the node to the host unless the condition holds."""
    if not condition:
        raise UnsupportedModelError(otherwise)


def fits(condition: object, otherwise: str) -> None:
    """Refuses these shapes, on any device, unless the condition holds."""
    if not condition:
        raise InputError(otherwise)


def constant(operand: Argument) -> Array:
    if isinstance(operand, Tensor):
        raise UnsupportedModelError("an input that must be constant is computed")
    return operand


def integers(operand: Argument | None, otherwise: Ints = ()) -> list[int]:
    """A constant input's integers, or else the attribute that held them in earlier opsets."""
    return list(otherwise) if operand is None else constant(operand).ravel().tolist()


def axis_of(x: Argument, axis: int, added: int = 0) -> int:
    rank = x.ndim + added
    fits(-rank <= axis < rank, f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def broadcast(*shapes: Dims) -> Dims:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            pairs = zip((1,) * (len(shape) - len(result)) + result, (1,) * (len(result) - len(shape)) + shape)  # noqa: B905
            merged = tuple(a if b in (1, a) else b if a == 1 else -1 for a, b in pairs)
            fits(-1 not in merged, f"{list(result)} and {list(shape)} do not broadcast")
            result = merged
    return result


class Builder:
    """Collects a graph's nodes. `name`, `op_type` and `outputs` describe the ONNX node being imported."""

    def __init__(self, opset: int, memo: dict[object, Any]) -> None:
        self.opset, self._memo = opset, memo
        self.name, self.op_type, self.outputs = "", "", 1
        self.nodes: dict[str, ir.Node] = {}
        # What a Pad of zeros was made from, and its pads, so that a convolution can do the padding itself.
        self.zero_padded: dict[Tensor, tuple[Tensor, list[int]]] = {}
        self._converted: dict[tuple[str, Tensor], Tensor] = {}

    def emit(
        self, op: ir.Op, reads: Mapping[str, Tensor], writes: Mapping[str, Tensor], part: str = ""
    ) -> None:
        """Adds a node. `part` names one that only prepares for the ONNX node's own work."""
        name = f"{self.name}/{part}" if part else self.name
        while name in self.nodes:
            name += "'"
        self.nodes[name] = ir.Node(name, "Transpose" if part else self.op_type, op, reads, writes)

    def new(self, shape: Dims, dtype: DType, order: Ints = (), exact: bool = False) -> Tensor:
        """A tensor in a new buffer. Unless it is `exact`, the plan decides how wide its floats are."""
        require(0 not in shape, "its output is empty")
        stored = None if dtype in FLOATS and not exact else dtype.name
        return Tensor.dense(Buffer(math.prod(shape), stored), shape, dtype, order)

    def tensor(self, operand: Argument) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        require(operand.size, "an input is empty")
        stored = "float32" if operand.dtype in FLOATS else operand.dtype.name
        return Tensor.dense(Buffer(operand.size, stored, operand), operand.shape, operand.dtype)

    def floats(self, operand: Argument) -> Tensor:
        if operand.dtype not in FLOATS:
            raise UnsupportedModelError(f"its input is {operand.dtype}")
        return self.tensor(operand)

    def map(self, text: str, dtype: DType | None = None, /, **operands: Argument | float) -> Tensor:
        """An elementwise formula of operands that broadcast. By default it has the first one's type."""
        shaped = [operand for operand in operands.values() if not isinstance(operand, int | float)]
        shape = broadcast(*[operand.shape for operand in shaped])
        arguments: list[int | str] = []
        inputs: dict[Tensor, int] = {}
        lead = None
        for operand in operands.values():
            if isinstance(operand, int | float):
                arguments.append(float(operand).hex())
            elif not isinstance(operand, Tensor) and operand.size == 1 and operand.dtype.kind == "f":
                arguments.append(operand.item().hex())
            else:
                if isinstance(operand, Tensor) and (lead is None or operand.size > lead.size):
                    lead = operand
                arguments.append(inputs.setdefault(self.tensor(operand).expanded(shape), len(inputs)))
        y = self.new(shape, dtype or shaped[0].dtype, lead.expanded(shape).order if lead else ())
        self.emit(ir.Map(bind(text, tuple(operands), tuple(arguments))), ir.numbered(inputs), {"y": y})
        return y

    def fetch(self, x: Tensor, axes: Ints, text: str, **tables: Array) -> Tensor:
        """A formula in which `fetch(x, i, j)` indexes one or two `axes` of x. The tables broadcast to the
        output, and give it its length along those axes."""
        kept = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
        shape = broadcast(kept, *[table.shape for table in tables.values()])
        strides = [0 if axis in axes else stride for axis, stride in enumerate(x.strides)]
        source = x.viewed([*shape, *(x.shape[a] for a in axes)], strides + [x.strides[a] for a in axes])
        y = self.new(shape, x.dtype, x.order)
        reads = [source, *(self.tensor(table).expanded(shape) for table in tables.values())]
        self.emit(ir.Map(parse(text, ("x", *tables))), ir.numbered(reads), {"y": y})
        return y

    def reduce(self, reduction: ir.Reduction, x: Tensor, axes: Ints) -> Tensor:
        """A reduction along axes, which keep a length of 1."""
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
        y = self.new(shape, INT64 if reduction == "argmax" else x.dtype, x.order)
        self.emit(ir.Map(COPY, reduction, tuple(sorted(axes))), {"x.0": self.floats(x)}, {"y": y})
        return y

    def copy(self, x: Tensor, y: Tensor, part: str = "") -> Tensor:
        self.emit(ir.Map(), {"x.0": x}, {"y": y}, part)
        return y

    def reshape(self, operand: Argument, shape: Ints) -> Tensor:
        x, shape = self.tensor(operand), tuple(shape)
        fits(
            math.prod(shape) == x.size and min(shape, default=1) > 0,
            f"{list(x.shape)} cannot become {list(shape)}",
        )
        return x.reshaped(shape) or Tensor.dense(
            self.copy(x, self.new(x.shape, x.dtype)).buffer, shape, x.dtype
        )

    def channels_last(self, x: Tensor) -> Tensor:
        """x in NHWC, as convolutions and pools read it."""
        if x.pitch:
            return x
        return self._once("nhwc", x, lambda: self.copy(x, self.new(x.shape, x.dtype, CHANNELS_LAST), "pack"))

    def four_channels(self, x: Tensor) -> Tensor:
        """x in NHWC, padded to four channels. Tensor-core engines cannot load rows of three."""

        def pack() -> Tensor:
            planar = x if x.is_row_major else self.copy(x, self.new(x.shape, x.dtype), "planar")
            y = self.new((x.shape[0], 4, *x.shape[2:]), x.dtype, CHANNELS_LAST)
            self.emit(ir.Pack(), {"x": planar}, {"y": y}, "pack")
            return y

        return self._once("four", x, pack)

    def derived(self, source: Array, how: object, make: Callable[[], _Value]) -> _Value:
        """The result of `make` for a weight, made once so that every shape shares it on the device."""
        key = (self.name, self.op_type, how)
        if key not in self._memo or self._memo[key][0] is not source:
            self._memo[key] = source, make()
        value: _Value = self._memo[key][1]
        return value

    def _once(self, kind: str, x: Tensor, make: Callable[[], Tensor]) -> Tensor:
        if (kind, x) not in self._converted:
            self._converted[kind, x] = make()
        return self._converted[kind, x]
