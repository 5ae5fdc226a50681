"""Operators that work element by element. Each is a formula; the passes join neighbours into one."""

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import helper

from gpu.graph.builder import BOOL, FLOATS, Argument, Builder, DType, broadcast, constant, fits, require
from gpu.graph.tensors import Tensor

_POWERS = {2: "x * x", 3: "x * x * x", 0.5: "sqrt(x)", -0.5: "1 / sqrt(x)", -1: "1 / x"}


def unary(text: str, **defaults: float) -> Callable[..., Tensor]:
    """An operator that is a formula of a float x and of its attributes."""

    def operator(g: Builder, x: Argument, **attributes: float) -> Tensor:
        require(attributes.keys() <= defaults.keys(), "it has an attribute that is not known")
        return g.map(text, x=g.floats(x), **(defaults | attributes))

    return operator


def binary(text: str, dtype: DType | None = None) -> Callable[..., Tensor]:
    """An operator that is a formula of a and b, which may be floats, integers or booleans."""

    def operator(g: Builder, a: Argument, b: Argument) -> Tensor:
        require(a.dtype != np.float64, "its input is float64")
        return g.map(text, dtype, a=a, b=b)

    return operator


def variadic(text: str) -> Callable[..., Argument]:
    def operator(g: Builder, *operands: Argument) -> Argument:
        return functools.reduce(lambda a, b: g.map(text, a=g.floats(a), b=g.floats(b)), operands)

    return operator


def mul(g: Builder, a: Argument, b: Argument) -> Argument:
    if not isinstance(b, Tensor) and b.ndim <= a.ndim and b.size == 1 and b.item() == 1:
        return a
    return binary("a * b")(g, a, b)


def div(g: Builder, a: Argument, b: Argument) -> Tensor:
    if not isinstance(b, Tensor) and b.all():
        return g.map("a * b", a=g.floats(a), b=g.derived(b, "inverse", lambda: 1 / b.astype(np.float32)))
    return g.map("a / b", a=g.floats(a), b=b)


def power(g: Builder, x: Argument, y: Argument) -> Tensor:
    if not isinstance(y, Tensor) and y.size == 1 and y.ndim <= x.ndim and y.item() in _POWERS:
        return g.map(_POWERS[y.item()], x=g.floats(x))
    return g.map("power(x, float32(y))", x=g.floats(x), y=y)


def mean(g: Builder, *operands: Argument) -> Tensor:
    return g.map("x * share", x=variadic("a + b")(g, *operands), share=1 / len(operands))


def clip(
    g: Builder, x: Argument, low: Argument | None = None, high: Argument | None = None, *,
    min: float = -math.inf, max: float = math.inf,
) -> Tensor:  # fmt: skip
    y = g.floats(x)
    for function, bound in (
        ("maximum", min if low is None else low),
        ("minimum", max if high is None else high),
    ):
        if isinstance(bound, Tensor) or np.isfinite(bound).all():
            y = g.map(f"{function}(x, bound)", x=y, bound=bound)
    return y


def prelu(g: Builder, x: Argument, slope: Argument) -> Tensor:
    return g.map("leaky(x, slope)", x=g.floats(x), slope=slope)


def gelu(g: Builder, x: Argument, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return g.map(
            "0.5 * x * (1 + tanh(k * (x + 0.044715 * x * x * x)))", x=g.floats(x), k=(2 / math.pi) ** 0.5
        )
    return g.map("0.5 * x * (1 + erf(x * k))", x=g.floats(x), k=0.5**0.5)


def swish(g: Builder, x: Argument, *, alpha: float = 1.0) -> Tensor:
    return g.map("silu(x)" if alpha == 1 else "x * sigmoid(alpha * x)", x=g.floats(x), alpha=alpha)


def logical_not(g: Builder, x: Argument) -> Tensor:
    return g.map("~x", BOOL, x=x)


def where(g: Builder, condition: Argument, a: Argument, b: Argument) -> Tensor:
    require(a.dtype != np.float64, "its input is float64")
    return g.map("where(condition, a, b)", a=a, b=b, condition=condition)


def cast(g: Builder, x: Argument, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Cast. The precision setting decides how floats are stored, so a cast between them is no step."""
    dtype = helper.tensor_dtype_to_np_dtype(to)
    require(dtype in FLOATS or dtype.kind in "biu", f"it casts to {dtype}")
    if dtype in FLOATS and x.dtype in FLOATS:
        return g.tensor(x)._replace(dtype=dtype)
    return g.map("float32(x)" if dtype in FLOATS else f"{dtype.name}(x)", dtype, x=x)


def cast_like(
    g: Builder, x: Argument, like: Argument, *, saturate: int = 1, round_mode: str = "up"
) -> Argument:
    if isinstance(x, Tensor):
        return cast(g, x, to=helper.np_dtype_to_tensor_dtype(like.dtype))
    return x.astype(like.dtype, copy=False)


def batch_normalization(
    g: Builder, x: Argument, scale: Argument, b: Argument, mean: Argument, var: Argument,
    *, epsilon: float = 1e-5,
    momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
) -> Tensor:  # fmt: skip
    """BatchNormalization. Its factors stay in float64, for a convolution to fold in before rounding."""
    require(spatial and not training_mode and g.outputs == 1, "it is in training mode")
    shape = (-1, *[1] * (x.ndim - 2))
    gain, shift, centre, variance = (
        constant(v).astype(np.float64).reshape(shape) for v in (scale, b, mean, var)
    )
    fits(broadcast(x.shape, gain.shape) == x.shape, "its parameters do not fit its channels")
    factor = gain / np.sqrt(variance + epsilon)
    return g.map("x * factor + term", x=g.floats(x), factor=factor, term=shift - centre * factor)


def identity(g: Builder, x: Argument) -> Argument:
    return x


def dropout(
    g: Builder, x: Argument, ratio_input: Argument | None = None, training_mode: Argument | None = None, *,
    ratio: float = 0.5, seed: int = 0,
) -> list[Argument]:  # fmt: skip
    require(training_mode is None or not constant(training_mode).any(), "it is in training mode")
    return [x, np.broadcast_to(np.True_, x.shape)]
