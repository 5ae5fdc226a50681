"""Quantised operators. Each becomes float arithmetic on the numbers that its integers stand for, with the
same rounding. A buffer that holds only such numbers says so, and a plan in INT8 stores it as 8 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

from gpu.graph.builder import FLOAT32, INT32, Argument, Builder, DType, axis_of, constant, fits, require
from gpu.graph.operators import convolution, movement, products
from gpu.graph.tensors import Array, Quantization, Tensor

UINT8 = np.dtype(np.uint8)
# These only pick among the elements of their first input, so they give the same on what those stand for.
_SELECTING = {"Flatten", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


def quantize_linear(
    g: Builder, x: Argument, scale: Argument, zero: Argument | None = None, *, axis: int = 1,
    block_size: int = 0, output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> Tensor:  # fmt: skip
    dtype = zero.dtype if zero is not None else helper.tensor_dtype_to_np_dtype(output_dtype or 2)
    require(dtype.kind in "iu" and not block_size, "it is in blocks, or not to 8 or 16-bit integers")
    real, quantization = g.floats(x), _per_tensor(scale, zero, dtype)
    if quantization:
        real = _fake_quantize(g, real, quantization)
    y = g.map(
        f"{dtype.name}(minimum(maximum(round(div_rn(x, scale)) + zero, low), high))",
        dtype,
        x=real,
        scale=_parameter(g, scale, x, axis),
        zero=_parameter(g, zero, x, axis),
        low=np.iinfo(dtype).min,
        high=np.iinfo(dtype).max,
    )
    if quantization:
        g.dequantized[y] = real, quantization
    return y


def dequantize_linear(
    g: Builder, x: Argument, scale: Argument, zero: Argument | None = None, *, axis: int = 1,
    block_size: int = 0, output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    require(x.dtype.kind in "iu" and not block_size, "it is in blocks, or not of integers")
    dtype = helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else scale.dtype
    source, quantization = g.tensor(x), _per_tensor(scale, zero, x.dtype)
    if source in g.dequantized and g.dequantized[source][1] == quantization:
        return g.dequantized[source][0]._replace(dtype=dtype)
    factor, shift = _parameter(g, scale, x, axis), _parameter(g, zero, x, axis)
    y = g.map("(float32(x) - zero) * scale", dtype, x=source, zero=shift, scale=factor)
    y.buffer.quantization = quantization
    return y


def dynamic_quantize_linear(g: Builder, x: Argument) -> list[Tensor]:
    flat = g.reshape(g.floats(x), [x.size])
    low, high = (g.reshape(g.reduce(end, flat, [0]), []) for end in ("min", "max"))
    span = g.map("maximum(high, 0) - minimum(low, 0)", high=high, low=low)
    scale = g.map("where(span == 0, 1, div_rn(span, 255))", span=span)
    zero = g.map("uint8(round(minimum(div_rn(-minimum(low, 0), scale), 255)))", UINT8, low=low, scale=scale)
    return [quantize_linear(g, x, scale, zero), scale, zero]


def qlinear_conv(
    g: Builder, x: Argument, x_scale: Argument, x_zero: Argument, w: Argument, w_scale: Argument,
    w_zero: Argument, y_scale: Argument, y_zero: Argument, b: Argument | None = None, *,
    channels_last: int = 0, **window: Any,
) -> Tensor:  # fmt: skip
    real = _channels_first(dequantize_linear(g, x, x_scale, x_zero), channels_last)
    y = convolution.conv(g, real, _weights(g, w, w_scale, w_zero, 0), _bias(g, b, x_scale, w_scale), **window)
    return quantize_linear(g, _as_given(y, channels_last), y_scale, y_zero)


def qlinear_matmul(
    g: Builder, a: Argument, a_scale: Argument, a_zero: Argument, b: Argument, b_scale: Argument,
    b_zero: Argument, y_scale: Argument, y_zero: Argument,
) -> Tensor:  # fmt: skip
    left = dequantize_linear(g, a, a_scale, a_zero, axis=-2)
    return quantize_linear(g, products.matmul(g, left, _weights(g, b, b_scale, b_zero, -1)), y_scale, y_zero)


def qgemm(
    g: Builder, a: Argument, a_scale: Argument, a_zero: Argument, b: Argument, b_scale: Argument,
    b_zero: Argument, c: Argument | None = None, y_scale: Argument | None = None,
    y_zero: Argument | None = None, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,  # noqa: N803
) -> Tensor:  # fmt: skip
    left, right = dequantize_linear(g, a, a_scale, a_zero), _weights(g, b, b_scale, b_zero, 1 - transB)
    bias = _bias(g, c, a_scale, b_scale)
    y = products.gemm(g, left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else quantize_linear(g, y, y_scale, y_zero)


def conv_integer(
    g: Builder, x: Argument, w: Argument, x_zero: Argument | None = None, w_zero: Argument | None = None,
    **window: Any,
) -> Tensor:  # fmt: skip
    y = convolution.conv(g, _centred(g, x, x_zero, 1), _centred(g, w, w_zero, 0), **window)
    return g.map("int32(round(y))", INT32, y=y)


def matmul_integer(
    g: Builder, a: Argument, b: Argument, a_zero: Argument | None = None, b_zero: Argument | None = None
) -> Tensor:
    y = products.matmul(g, _centred(g, a, a_zero, -2), _centred(g, b, b_zero, -1))
    return g.map("int32(round(y))", INT32, y=y)


def matmul_integer_to_float(
    g: Builder, a: Argument, b: Argument, a_scale: Argument, b_scale: Argument,
    a_zero: Argument | None = None, b_zero: Argument | None = None, bias: Argument | None = None,
) -> Tensor:  # fmt: skip
    y = products.matmul(g, _centred(g, a, a_zero, -2), _centred(g, b, b_zero, -1))
    return g.map("y * (a * b) + bias", y=y, a=a_scale, b=b_scale, bias=0 if bias is None else bias)


def dynamic_quantize_matmul(
    g: Builder, a: Argument, b: Argument, b_scale: Argument, b_zero: Argument | None = None,
    bias: Argument | None = None,
) -> Tensor:  # fmt: skip
    integers, scale, zero = dynamic_quantize_linear(g, a)
    return matmul_integer_to_float(g, integers, b, scale, b_scale, zero, b_zero, bias)


def qlinear_unary(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ONNX Runtime's quantised form of an operator of one input."""

    def quantized(
        g: Builder, x: Argument, x_scale: Argument, x_zero: Argument | None, y_scale: Argument,
        y_zero: Argument | None = None, *, channels_last: int = 0, opset: int = 0, **attributes: Any,
    ) -> Tensor:  # fmt: skip
        g.source = g.source._replace(opset=opset or g.source.opset)
        real = _channels_first(dequantize_linear(g, x, x_scale, x_zero), channels_last)
        y = _as_given(operator(g, real, **attributes), channels_last)
        return quantize_linear(g, y, y_scale, _or_zero(y_zero, x.dtype))

    return quantized


def qlinear_binary(text: str) -> Callable[..., Tensor]:
    """ONNX Runtime's quantised form of a formula of a and b."""

    def quantized(
        g: Builder, a: Argument, a_scale: Argument, a_zero: Argument | None, b: Argument, b_scale: Argument,
        b_zero: Argument | None, y_scale: Argument, y_zero: Argument | None = None,
    ) -> Tensor:  # fmt: skip
        y = g.map(text, a=_real(g, a, a_scale, a_zero), b=_real(g, b, b_scale, b_zero))
        return quantize_linear(g, y, y_scale, _or_zero(y_zero, a.dtype))

    return quantized


def qlinear_concat(g: Builder, y_scale: Argument, y_zero: Argument, *triples: Argument, axis: int) -> Tensor:
    fits(triples and len(triples) % 3 == 0, "it needs a scale and a zero point for each input")
    parts = [
        _real(g, x, scale, zero) for x, scale, zero in zip(*(triples[i::3] for i in range(3)), strict=True)
    ]
    return quantize_linear(g, movement.concat(g, *parts, axis=axis), y_scale, y_zero)


def qlinear_where(
    g: Builder, condition: Argument, a: Argument, a_scale: Argument, a_zero: Argument, b: Argument,
    b_scale: Argument, b_zero: Argument, y_scale: Argument, y_zero: Argument,
) -> Tensor:  # fmt: skip
    y = g.map("where(c, a, b)", a=_real(g, a, a_scale, a_zero), b=_real(g, b, b_scale, b_zero), c=condition)
    return quantize_linear(g, y, y_scale, y_zero)


def apply_operator(
    g: Builder, op_type: str, operator: Callable[..., Any], operands: Sequence[Argument | None],
    attributes: dict[str, Any],
) -> Any:  # fmt: skip
    """Calls an operator. One that selects among quantised integers selects among what they stand for."""
    is_selecting = op_type in _SELECTING or (
        op_type == "Resize" and attributes.get("mode", "nearest") == "nearest"
    )
    x = operands[0] if is_selecting else None
    if not isinstance(x, Tensor) or x not in g.dequantized:
        return operator(g, *operands, **attributes)
    real, (scale, zero) = g.dequantized[x]
    parameters = np.array(scale, FLOAT32), np.array(zero + 128 * (x.dtype == UINT8), x.dtype)
    result = operator(g, real, *operands[1:], **attributes)
    return [quantize_linear(g, y, *parameters) for y in (result if isinstance(result, list) else [result])]


def _fake_quantize(g: Builder, x: Tensor, quantization: Quantization) -> Tensor:
    """x rounded to the numbers that 8 bits stand for. A Concat's parts are rounded as they are written."""
    if x.buffer.quantization == quantization:
        return x
    if x in g.concatenated:
        parts, axis = g.concatenated[x]
        original = g.joined[axis, parts[0]]
        y = movement.concat(g, *(_fake_quantize(g, part, quantization) for part in parts), axis=axis)
        g.joined[axis, parts[0]] = original  # a later Concat may extend the file's own
        return y
    y = g.map("fake_quantize(x, scale, zero)", x=x, scale=quantization.scale, zero=quantization.zero_point)
    y.buffer.quantization = quantization
    if x in g.zero_padded:
        source, pads = g.zero_padded[x]
        g.zero_padded[y] = _fake_quantize(g, source, quantization), pads
    return y


def _per_tensor(scale: Argument, zero: Argument | None, dtype: DType) -> Quantization | None:
    """The quantization of 8-bit integers with one constant scale. Unsigned ones are shifted by 128."""
    if isinstance(scale, Tensor) or isinstance(zero, Tensor) or scale.size != 1 or dtype.itemsize != 1:
        return None
    zero_point = int(_or_zero(zero, dtype).item()) - 128 * (dtype == UINT8)  # type: ignore[union-attr]
    return Quantization(float(scale.item()), zero_point) if 0 < scale.item() < np.inf else None


def _parameter(g: Builder, values: Argument | None, x: Argument, axis: int) -> Argument:
    """A scale or a zero point as floats that broadcast with x. One of several axes does so as it is."""
    if values is None:
        return np.zeros((), FLOAT32)
    shape = () if values.size == 1 else values.shape
    if len(shape) == 1:
        fits(values.size == x.shape[axis_of(x, axis)], "its scales do not fit its input")
        shape += (1,) * (x.ndim - 1 - axis_of(x, axis))
    if isinstance(values, Tensor):
        return g.map("float32(x)", FLOAT32, x=g.reshape(values, shape))
    return values.astype(FLOAT32).reshape(shape)


def _real(g: Builder, x: Argument, scale: Argument, zero: Argument | None, axis: int = 1) -> Argument:
    """What integers stand for. A constant stays one, and is the same array at each shape."""
    if isinstance(x, Tensor) or isinstance(scale, Tensor) or isinstance(zero, Tensor):
        return dequantize_linear(g, x, scale, zero, axis=axis)
    factor, shift = (constant(_parameter(g, values, x, axis)) for values in (scale, zero))
    return g.derived(x, ("real", id(x)), lambda: np.asarray((x.astype(FLOAT32) - shift) * factor))


def _centred(g: Builder, x: Argument, zero: Argument | None, axis: int) -> Argument:
    """Integers less their zero point, as floats."""
    return _real(g, x, np.ones((), FLOAT32), zero, axis)


def _weights(g: Builder, w: Argument, scale: Argument, zero: Argument, axis: int) -> Argument:
    if not isinstance(scale, Tensor) and not isinstance(zero, Tensor):
        g.source = g.source._replace(weight_parameters=(scale, zero))
    return _real(g, w, scale, zero, axis)


def _bias(g: Builder, b: Argument | None, x_scale: Argument, w_scale: Argument) -> Argument | None:
    """An INT32 bias, whose scale is that of the sums."""
    if b is None:
        return None
    if isinstance(b, Tensor) or isinstance(x_scale, Tensor) or isinstance(w_scale, Tensor):
        return g.map("float32(b) * x * w", FLOAT32, b=b, x=x_scale, w=w_scale)
    return np.asarray(b * (x_scale.astype(np.float64).item() * w_scale.ravel()), FLOAT32)


def _or_zero(zero: Argument | None, dtype: DType) -> Argument | Array:
    return np.zeros((), dtype) if zero is None else zero


def _channels_first(x: Tensor, channels_last: int) -> Tensor:
    return x.transposed((0, x.ndim - 1, *range(1, x.ndim - 1))) if channels_last else x


def _as_given(y: Tensor, channels_last: int) -> Tensor:
    return y.transposed((0, *range(2, y.ndim), 1)) if channels_last else y
