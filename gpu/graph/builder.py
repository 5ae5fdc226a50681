"""The builder that operators add their nodes to."""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from gpu.errors import InputError, UnsupportedModelError
from gpu.graph import ir
from gpu.graph.formula import COPY, bind
from gpu.graph.tensors import CHANNELS_LAST, Array, Buffer, Dims, Quantization, Tensor, without_repeats

# A tensor depends on the model's input; an array is constant.
Argument = Tensor | Array
Ints = Sequence[int]
DType = np.dtype[Any]
_Value = TypeVar("_Value")

FLOAT32, BOOL = np.dtype(np.float32), np.dtype(np.bool_)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
# These are computed in float32, whatever the file says.
FLOATS = (FLOAT32, np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
_COPIES = {"to_host": "MemcpyToHost", "to_device": "MemcpyFromHost"}
# From this size on, a constant whose first axis has a period is stored as one period, and tiled at each run.
_MIN_TILED_BYTES = 1 << 20


class Fetched(NamedTuple):
    """An operand that a formula reads as `fetch(x, i, j, …)`, with an index for each of its `axes`."""

    x: Tensor
    axes: Ints

    @property
    def shape(self) -> Dims:
        """The shape that it broadcasts as. The indices give the output its length along the `axes`."""
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(self.x.shape))

    @property
    def dtype(self) -> DType:
        return self.x.dtype

    def expanded(self, shape: Dims) -> Tensor:
        """A view of that shape, followed by the `axes`."""
        x, axes = self
        strides = [0 if axis in axes else stride for axis, stride in enumerate(x.strides)]
        return x.viewed([*shape, *(x.shape[a] for a in axes)], strides + [x.strides[a] for a in axes])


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


def along(x: Argument, axis: int, table: Array) -> Array:
    """A vector, shaped to broadcast along one axis of x."""
    return table.reshape(-1, *[1] * (x.ndim - 1 - axis))


def positions(length: int, trailing_axes: int = 0) -> Array:
    """The indices along an axis, shaped to broadcast with that many axes after it."""
    return np.arange(length, dtype=np.int32).reshape(-1, *[1] * trailing_axes)


def channels_last_order(rank: int) -> Dims:
    return (0, *range(2, rank), 1)


def broadcast(*shapes: Dims) -> Dims:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            pairs = zip((1,) * (len(shape) - len(result)) + result, (1,) * (len(result) - len(shape)) + shape)  # noqa: B905
            merged = tuple(a if b in (1, a) else b if a == 1 else -1 for a, b in pairs)
            fits(-1 not in merged, f"{list(result)} and {list(shape)} do not broadcast")
            result = merged
    return result


class Source(NamedTuple):
    """The ONNX node that is being imported. `origin` is its first output, and `outputs` counts them.

    If it `is_exact`, a later node rounds or compares its result, so its arithmetic must be IEEE's to the last
    bit. If it `feeds_products`, only convolutions and matrix products read its result.
    `weight_parameters` are the scale and the zero point that its weights were dequantised with.
    """

    name: str
    op_type: str
    origin: str = ""
    opset: int = 0
    outputs: int = 1
    is_exact: bool = False
    feeds_products: bool = False
    weight_parameters: tuple[Array, Array] | None = None


class Builder:
    """Collects a graph's nodes. `memo` keeps what is derived from the weights, for all shapes."""

    def __init__(self, memo: dict[object, Any]) -> None:
        self.source, self._memo = Source("", ""), memo
        self.nodes: dict[str, ir.Node] = {}
        # What a Pad of zeros was made from, and its pads, so that a convolution can do the padding itself.
        self.zero_padded: dict[Tensor, tuple[Tensor, list[int]]] = {}
        # The source of each image that a Resize made by repeating every pixel twice, both ways.
        self.doubled: dict[Tensor, Tensor] = {}
        # The latest Concat along an axis that starts with a tensor: its parts, and its result.
        self.joined: dict[tuple[int, Tensor], tuple[list[Tensor], Tensor]] = {}
        # The parts and the axis of each Concat's result, unless it extends an earlier one.
        self.concatenated: dict[Tensor, tuple[list[Tensor], int]] = {}
        # What each tensor of quantised integers stands for.
        self.dequantized: dict[Tensor, tuple[Tensor, Quantization]] = {}
        # The model input that each buffer holds, perhaps as integers of another type.
        self.input_names: dict[Buffer, str] = {}
        self.index_inputs: list[ir.IndexInput] = []
        self._converted: dict[tuple[str, Tensor], Tensor] = {}
        # The buffers that a convolution wrote, or that have their layout from one.
        self._convolved: set[Buffer] = set()
        self._repeats: Counter[str] = Counter()
        self._host_names: set[str] = set()

    def emit(
        self, op: ir.Op, reads: Mapping[str, Tensor], writes: Mapping[str, Tensor], part: str = ""
    ) -> None:
        """Adds a node. `part` names one that only prepares for the ONNX node's own work."""
        name = self._unique(f"{self.source.name}/{part}" if part else self.source.name, self.nodes)
        op_type = _COPIES.get(part, "Transpose") if part else self.source.op_type
        self.nodes[name] = ir.Node(name, op_type, op, reads, writes, self.source.origin)
        if isinstance(op, ir.Conv):
            self._convolved.add(writes["y"].buffer)
        selects = isinstance(op, ir.Pack) or (isinstance(op, ir.Pool) and op.kind == "max")
        if (selects or self.nodes[name].is_copy) and writes["y"].is_whole:
            [x], y = reads.values(), writes["y"]
            y.buffer.quantization, y.buffer.name = x.buffer.quantization, x.buffer.name if part else ""

    def new(self, shape: Dims, dtype: DType, order: Ints = (), exact: bool = False) -> Tensor:
        """A tensor in a new buffer. Unless it is `exact`, the plan decides how wide its floats are."""
        require(0 not in shape, "its output is empty")
        stored = None if dtype in FLOATS and not exact else dtype.name
        return Tensor.dense(Buffer(math.prod(shape), stored), shape, dtype, order)

    def on_host(self, name: str, dtype: DType, shape: Dims = ()) -> Tensor:
        """A new value on the host. Its name there is unique, also in a loop's body."""
        self._host_names.add(name := self._unique(name, self._host_names))
        return Tensor.dense(Buffer(0, dtype.name, host=name), shape, dtype)

    def tensor(self, operand: Argument, as_float32: bool = False) -> Tensor:
        """An operand as a tensor. What a constant only repeats, as along a batch axis, is stored once."""
        if isinstance(operand, Tensor):
            return operand
        require(operand.size, "an input is empty")
        values = without_repeats(operand, periods=operand.nbytes >= _MIN_TILED_BYTES)
        stored = "float32" if as_float32 or operand.dtype in FLOATS else operand.dtype.name
        x = Tensor.dense(Buffer(values.size, stored, values), values.shape, operand.dtype)
        if x.ndim and x.shape[0] not in (1, len(operand)):
            x = self.tiled(x, [len(operand) // x.shape[0], *[1] * (x.ndim - 1)])
        return x.expanded(operand.shape)

    def floats(self, operand: Argument) -> Tensor:
        if operand.dtype not in FLOATS:
            raise UnsupportedModelError(f"its input is {operand.dtype}")
        return self.tensor(operand)

    def map(self, text: str, dtype: DType | None = None, /, **operands: Argument | Fetched | float) -> Tensor:
        """An elementwise formula of operands that broadcast. By default it has the first one's type."""
        shaped = [operand for operand in operands.values() if not isinstance(operand, int | float)]
        shape = broadcast(*[operand.shape for operand in shaped])
        arguments: list[int | str] = []
        inputs: dict[Tensor, int] = {}
        order: Dims = ()
        largest = 0.0
        for operand in operands.values():
            if isinstance(operand, int | float):
                arguments.append(float(operand).hex())
                continue
            if isinstance(operand, Fetched):
                view, order, largest = operand.expanded(shape), operand.x.order, math.inf
            elif isinstance(operand, Tensor):
                view = operand.expanded(shape)
                # Among equals, a convolution's layout wins, since the next one is likely to want it too.
                weight = operand.size + 0.5 * (operand.buffer in self._convolved)
                order, largest = (view.order, weight) if weight > largest else (order, largest)
            elif operand.size == 1 and (operand.dtype.kind == "f" or operand.dtype in FLOATS):
                arguments.append(float(operand.item()).hex())
                continue
            else:
                view = self.tensor(operand, as_float32=operand.dtype.kind == "f").expanded(shape)
            arguments.append(inputs.setdefault(view, len(inputs)))
        y = self.new(shape, dtype or shaped[0].dtype, order)
        if any(x.buffer in self._convolved and x.order == y.order for x in inputs):
            self._convolved.add(y.buffer)
        self.emit(ir.Map(bind(text, tuple(operands), tuple(arguments))), ir.numbered(inputs), {"y": y})
        return y

    def fetch(self, x: Tensor, axes: Ints, text: str, /, **operands: Argument | float) -> Tensor:
        """A formula that reads x at indices along `axes`. The other operands broadcast to x's rank."""
        return self.map(text, x=Fetched(x, axes), **operands)

    def check_indices(self, indices: Tensor, length: int) -> None:
        """Has each request's values checked on the host, if these indices are a whole input of the model."""
        if (name := self.input_names.get(indices.buffer)) and indices.is_whole:
            self.index_inputs.append(ir.IndexInput(name, length, self.source.name))

    def reduce(self, reduction: ir.Reduction, x: Tensor, axes: Ints) -> Tensor:
        """A reduction along axes, which keep a length of 1."""
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
        y = self.new(shape, INT64 if reduction == "argmax" else x.dtype, x.order)
        self.emit(ir.Map(COPY, reduction, tuple(sorted(axes))), {"x.0": x}, {"y": y})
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

    def regrouped(self, parts: Tensor, shape: Dims, order: Ints = (), part: str = "") -> Tensor:
        """A copy in a new layout, in which each axis joins some neighbouring axes of `parts`."""
        y = self.new(shape, parts.dtype, order)
        self.copy(parts, self.reshape(y, parts.shape), part)
        return y

    def tiled(self, x: Tensor, counts: Ints) -> Tensor:
        pairs = list(zip(counts, x.shape, strict=True))
        repeated = x.viewed([n for pair in pairs for n in pair], [s for step in x.strides for s in (0, step)])
        return self.regrouped(repeated, tuple(map(math.prod, pairs)), x.order)

    def rearranged(self, x: Argument, split: Ints, order: Ints, shape: Ints) -> Argument:
        """A reshape, a transpose and a reshape. A constant stays one, and is the same array at each shape."""
        if isinstance(x, Tensor):
            return self.reshape(self.reshape(x, split).transposed(order), shape)
        fits(math.prod(split) == x.size, f"{list(x.shape)} cannot become {list(split)}")
        how = tuple(split), tuple(order), tuple(shape)
        return self.derived(x, how, lambda: x.reshape(split).transpose(order).reshape(shape))

    def row_major(self, x: Tensor) -> Tensor:
        """x with no gaps, at the start of a buffer."""
        return x if x.is_row_major else self.copy(x, self.new(x.shape, x.dtype))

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
        key = (self.source.origin, how)
        if key not in self._memo or self._memo[key][0] is not source:
            self._memo[key] = source, make()
        value: _Value = self._memo[key][1]
        return value

    def _unique(self, wanted: str, taken: Container[str]) -> str:
        name = wanted
        while name in taken:
            self._repeats[wanted] += 1
            name = f"{wanted}'{self._repeats[wanted]}"
        return name

    def _once(self, kind: str, x: Tensor, make: Callable[[], Tensor]) -> Tensor:
        if (kind, x) not in self._converted:
            self._converted[kind, x] = make()
        return self._converted[kind, x]
