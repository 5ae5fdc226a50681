"""ONNX operators, one function each: inputs are positional and attributes are keywords.

An input is a `Value` if it depends on the model's input and an array if it is constant. A function
returns what to compute, or the `Value` that its output is another view of.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from gpu.errors import UnsupportedModelError
from gpu.graph.ir import Array, Conv, Epilogue, GlobalMean, Op, Pointwise, Pool, Softmax, Tensor, Window

Ints = Sequence[int]


@dataclass(frozen=True)
class Value:
    """A tensor as ONNX sees it: [N, C, H, W], or that without trailing axes of length 1."""

    tensor: Tensor
    rank: int

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape[: self.rank])

    @property
    def channels(self) -> int:
        return self.tensor.shape.c


@dataclass(frozen=True)
class Compute:
    op: Op
    inputs: tuple[Value, ...]
    dims: tuple[int, ...]


Operand = Value | Array


def conv(
    x: Operand, w: Operand, b: Operand | None = None, *, auto_pad: str = "NOTSET", dilations: Ints = (1, 1),
    group: int = 1, kernel_shape: Ints = (), pads: Ints = (0, 0, 0, 0), strides: Ints = (1, 1),
) -> Compute:  # fmt: skip
    image, weight = _variable(x, rank=4), _constant(w)
    require(group == 1, "it is a grouped convolution")
    require(weight.ndim == 4 and weight.shape[1] == image.channels, "its weights do not fit its input")
    require(tuple(kernel_shape) in ((), weight.shape[2:]), "its kernel_shape does not fit its weights")
    window = _window(image, weight.shape[2:], strides, pads, dilations, auto_pad)
    channels = len(weight)
    bias = np.zeros(channels) if b is None else _vector(b, channels)
    op = Conv(weight, window, Epilogue(np.ones(channels), bias))
    return Compute(op, (image,), window.output(image.tensor.shape, channels))


def gemm(
    a: Operand, b: Operand, c: Operand | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,  # noqa: N803
) -> Compute:  # fmt: skip
    rows, weight = _variable(a, rank=2), _constant(b) if transB else _constant(b).T
    require(not transA, "it transposes the batch axis")
    require(weight.ndim == 2 and weight.shape[1] == rows.channels, "its weights do not fit its input")
    dims = (rows.dims[0], len(weight))
    bias = np.zeros(dims[1]) if c is None else beta * _per_channel(c, dims)
    op = Conv(weight[:, :, None, None], Window(), Epilogue(np.full(dims[1], alpha), bias))
    return Compute(op, (rows,), dims)


def matmul(a: Operand, b: Operand) -> Compute:
    return gemm(a, b)


def batch_normalization(
    x: Operand, scale: Operand, b: Operand, mean: Operand, var: Operand, *, epsilon: float = 1e-5,
    momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
) -> Compute:  # fmt: skip
    require(bool(spatial) and not training_mode, "it is in training mode")
    channels = _variable(x).channels
    factor = _vector(scale, channels) / np.sqrt(_vector(var, channels) + epsilon)
    return _affine(x, factor, _vector(b, channels) - _vector(mean, channels) * factor)


def add(a: Operand, b: Operand) -> Compute:
    if isinstance(a, Value) and isinstance(b, Value):
        require(a.dims == b.dims, "it broadcasts one computed tensor over another")
        return Compute(Pointwise(replace(Epilogue.identity(a.channels), residual=True)), (a, b), a.dims)
    x, term = (a, b) if isinstance(a, Value) else (b, a)
    return _affine(x, 1.0, _per_channel(term, _variable(x).dims))


def sub(a: Operand, b: Operand) -> Compute:
    return _affine(a, 1.0, -_per_channel(b, _variable(a).dims))


def mul(a: Operand, b: Operand) -> Compute:
    x, factor = (a, b) if isinstance(a, Value) else (b, a)
    return _affine(x, _per_channel(factor, _variable(x).dims), 0.0)


def div(a: Operand, b: Operand) -> Compute:
    divisor = _per_channel(b, _variable(a).dims)
    require(bool(divisor.all()), "it divides by zero")
    return _affine(a, 1 / divisor, 0.0)


def relu(x: Operand) -> Compute:
    value = _variable(x)
    op = Pointwise(replace(Epilogue.identity(value.channels), activation="relu"))
    return Compute(op, (value,), value.dims)


def max_pool(
    x: Operand, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0), storage_order: int = 0, strides: Ints = (1, 1),
) -> Compute:  # fmt: skip
    image = _variable(x, rank=4)
    return _pool(
        image, Pool("max", _window(image, kernel_shape, strides, pads, dilations, auto_pad)), ceil_mode
    )


def average_pool(
    x: Operand, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Ints = (1, 1), pads: Ints = (0, 0, 0, 0), strides: Ints = (1, 1),
) -> Compute:  # fmt: skip
    image = _variable(x, rank=4)
    window = _window(image, kernel_shape, strides, pads, dilations, auto_pad)
    return _pool(image, Pool("padded_mean" if count_include_pad else "mean", window), ceil_mode)


def global_average_pool(x: Operand) -> Compute:
    return reduce_mean(x, axes=(2, 3))


def reduce_mean(
    x: Operand, axes_input: Operand | None = None, *, axes: Ints = (), keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Compute:  # fmt: skip
    image = _variable(x, rank=4)
    reduced = {axis % 4 for axis in _axes(axes_input, axes)}
    require(reduced == {2, 3}, "it reduces other axes than height and width")
    return Compute(GlobalMean(), (image,), image.dims[:2] + ((1, 1) if keepdims else ()))


def softmax(x: Operand, *, axis: int = -1) -> Compute:
    rows = _variable(x, rank=2)
    require(axis in (1, -1), "it runs across the batch")
    return Compute(Softmax(), (rows,), rows.dims)


def flatten(x: Operand, *, axis: int = 1) -> Value:
    dims = _variable(x).dims
    return _view(x, (math.prod(dims[:axis]), math.prod(dims[axis:])))


def reshape(x: Operand, shape: Operand, *, allowzero: int = 0) -> Value:
    dims, wanted = _variable(x).dims, _constant(shape).tolist()
    if not allowzero:
        wanted = [dims[i] if size == 0 and i < len(dims) else size for i, size in enumerate(wanted)]
    rest = math.prod(dims) // max(1, -math.prod(wanted))
    return _view(x, tuple(rest if size == -1 else size for size in wanted))


def squeeze(x: Operand, axes_input: Operand | None = None, *, axes: Ints = ()) -> Value:
    dims = _variable(x).dims
    dropped = {axis % len(dims) for axis in _axes(axes_input, axes)}
    require(bool(dropped), "it may drop the batch axis")
    return _view(x, tuple(size for axis, size in enumerate(dims) if axis not in dropped))


def identity(x: Operand) -> Value:
    return _variable(x)


def dropout(
    x: Operand, ratio_input: Operand | None = None, training_mode: Operand | None = None, *,
    ratio: float = 0.5, seed: int = 0,
) -> Value:  # fmt: skip
    require(training_mode is None or not _constant(training_mode).any(), "it is in training mode")
    return _variable(x)


def cast(x: Operand, *, to: int, saturate: int = 1) -> Value:
    """The precision setting decides how floats are stored, so a cast between them is no step."""
    require(to in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16), "it casts to a type that is no float")
    return _variable(x)


OPERATORS: dict[str, Callable[..., Compute | Value]] = {
    "Add": add,
    "AveragePool": average_pool,
    "BatchNormalization": batch_normalization,
    "Cast": cast,
    "Conv": conv,
    "Div": div,
    "Dropout": dropout,
    "Flatten": flatten,
    "Gemm": gemm,
    "GlobalAveragePool": global_average_pool,
    "Identity": identity,
    "MatMul": matmul,
    "MaxPool": max_pool,
    "Mul": mul,
    "ReduceMean": reduce_mean,
    "Relu": relu,
    "Reshape": reshape,
    "Softmax": softmax,
    "Squeeze": squeeze,
    "Sub": sub,
}


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UnsupportedModelError(otherwise)


def _variable(operand: Operand, rank: int | None = None) -> Value:
    if not isinstance(operand, Value):
        raise UnsupportedModelError("it has a constant where a computed tensor is needed")
    require(rank in (None, operand.rank), f"its input has {operand.rank} axes, not {rank}")
    return operand


def _constant(operand: Operand) -> Array:
    if isinstance(operand, Value):
        raise UnsupportedModelError("it has a computed tensor where a constant is needed")
    return operand


def _vector(operand: Operand, channels: int) -> Array:
    require(_constant(operand).shape == (channels,), "its parameters do not fit its channels")
    return _constant(operand).astype(np.float64)


def _per_channel(operand: Operand, dims: tuple[int, ...]) -> Array:
    """A constant that broadcasts over `dims` and varies along the channels at most."""
    constant = _constant(operand)
    shape = (1,) * (len(dims) - constant.ndim) + constant.shape
    fits = len(shape) == len(dims) and constant.size == shape[1] and shape[1] in (1, dims[1])
    require(fits, "its constant varies along another axis than the channels")
    return np.broadcast_to(constant.astype(np.float64).ravel(), dims[1])


def _axes(axes_input: Operand | None, attribute: Ints) -> Ints:
    return attribute if axes_input is None else _constant(axes_input).tolist()


def _affine(x: Operand, scale: Array | float, bias: Array | float) -> Compute:
    value = _variable(x)
    epilogue = Epilogue(np.full(value.channels, scale), np.full(value.channels, bias))
    return Compute(Pointwise(epilogue), (value,), value.dims)


def _pool(image: Value, pool: Pool, ceil_mode: int) -> Compute:
    return Compute(pool, (image,), pool.window.output(image.tensor.shape, image.channels, bool(ceil_mode)))


def _view(x: Operand, dims: tuple[int, ...]) -> Value:
    tensor = _variable(x).tensor
    same = len(dims) in (2, 4) and (*dims, 1, 1)[:4] == tensor.shape
    require(same, "it moves data between axes")
    return Value(tensor, len(dims))


def _window(image: Value, size: Ints, strides: Ints, pads: Ints, dilations: Ints, auto_pad: str) -> Window:
    require((len(size), len(strides), len(dilations), len(pads)) == (2, 2, 2, 4), "it is not two-dimensional")
    require(min(*size, *strides, *dilations) > 0 and min(pads) >= 0, "its window is not valid")
    window = Window((size[0], size[1]), (strides[0], strides[1]), dilation=(dilations[0], dilations[1]))
    if auto_pad == "VALID":
        return window
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        totals = [
            max(0, (length - 1) // strides[axis] * strides[axis] + window.reach(axis) - length)
            for axis, length in enumerate(image.dims[2:])
        ]
        before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
        pads = [*before, totals[0] - before[0], totals[1] - before[1]]
    return replace(window, pad_before=(pads[0], pads[1]), pad_after=(pads[2], pads[3]))
