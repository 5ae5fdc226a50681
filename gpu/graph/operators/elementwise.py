"""Operators that work element by element. Each is a formula; the passes join neighbours into one."""

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import helper

from gpu.graph.builder import (
    BOOL,
    FLOAT32,
    FLOATS,
    Argument,
    Builder,
    DType,
    broadcast,
    constant,
    fits,
    integers,
    positions,
    require,
)
from gpu.graph.tensors import Array, Tensor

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


def numeric(text: str) -> Callable[..., Tensor]:
    """An operator that is a formula of x, which may be floats or integers. `{type}` in it casts to x's."""

    def operator(g: Builder, x: Argument) -> Tensor:
        return g.map(text.format(type="float32" if x.dtype in FLOATS else x.dtype.name), x=_numbers(g, x))

    return operator


def variadic(text: str) -> Callable[..., Argument]:
    def operator(g: Builder, *operands: Argument) -> Argument:
        return functools.reduce(lambda a, b: g.map(text, a=_numbers(g, a), b=_numbers(g, b)), operands)

    return operator


# Those that ONNX Runtime's fused operators can name.
ACTIVATIONS = {
    "Elu": unary("elu(x, alpha)", alpha=1.0),
    "HardSigmoid": unary("minimum(relu(alpha * x + beta), 1)", alpha=0.2, beta=0.5),
    "HardSwish": unary("x * minimum(relu(x * 0.16666666666666666 + 0.5), 1)"),
    "LeakyRelu": unary("leaky(x, alpha)", alpha=0.01),
    "Relu": unary("relu(x)"),
    "Selu": unary("gamma * elu(x, alpha)", alpha=1.6732631921768188, gamma=1.0507010221481323),
    "Sigmoid": unary("sigmoid(x)"),
    "Softplus": unary("softplus(x)"),
    "Softsign": unary("x / (1 + abs(x))"),
    "Tanh": unary("tanh(x)"),
}


def mul(g: Builder, a: Argument, b: Argument) -> Argument:
    if not isinstance(b, Tensor) and b.ndim <= a.ndim and b.size == 1 and b.item() == 1:
        return a
    return binary("mul_rn(a, b)" if g.source.is_exact and a.dtype in FLOATS else "a * b")(g, a, b)


def div(g: Builder, a: Argument, b: Argument) -> Tensor:
    """Div. Unless it must be exact, a constant divisor becomes a factor, which a convolution can fold in."""
    if a.dtype.kind in "iu":
        return g.map("quotient(a, b)", a=a, b=b)
    if g.source.is_exact:
        return g.map("div_rn(a, b)", a=g.floats(a), b=b)
    if not isinstance(b, Tensor):
        inverse = g.derived(b, "inverse", lambda: _inverse(b))
        if inverse is not None:
            return g.map("a * b", a=g.floats(a), b=inverse)
    return g.map("a / b", a=g.floats(a), b=b)


def reciprocal(g: Builder, x: Argument) -> Tensor:
    return g.map("div_rn(1, x)" if g.source.is_exact else "1 / x", x=g.floats(x))


def mod(g: Builder, a: Argument, b: Argument, *, fmod: int = 0) -> Tensor:
    """Mod. With `fmod` the result has the sign of a, and else that of b."""
    rest = g.map("remainder(a, b)", a=_numbers(g, a), b=b)
    return rest if fmod else g.map("where((r < 0) & (0 < b) | (0 < r) & (b < 0), r + b, r)", r=rest, b=b)


def is_nan(g: Builder, x: Argument) -> Tensor:
    return g.map("~(x == x)", BOOL, x=g.floats(x))


def is_inf(g: Builder, x: Argument, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    low, high = (-math.inf if detect_negative else math.nan), (math.inf if detect_positive else math.nan)
    return g.map("(x == low) | (x == high)", BOOL, x=g.floats(x), low=low, high=high)


def trilu(g: Builder, x: Argument, k: Argument | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = x.shape[-2:]
    diagonal = positions(rows, 1) + np.int32(np.clip(integers(k, [0])[0], -rows, columns))
    text = f"where({'diagonal <= column' if upper else 'column <= diagonal'}, x, zero)"
    return g.map(
        text, x=_numbers(g, x), diagonal=diagonal, column=positions(columns), zero=np.zeros((), x.dtype)
    )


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
    y = _numbers(g, x)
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
    if alpha == 1:
        return g.map("silu(x)", x=g.floats(x))
    return g.map("x * sigmoid(alpha * x)", x=g.floats(x), alpha=alpha)


def logical_not(g: Builder, x: Argument) -> Tensor:
    return g.map("~x", BOOL, x=x)


def where(g: Builder, condition: Argument, a: Argument, b: Argument) -> Tensor:
    require(a.dtype != np.float64, "its input is float64")
    return g.map("where(condition, a, b)", a=a, b=b, condition=condition)


def cast(g: Builder, x: Argument, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Cast. One to 16-bit floats rounds, unless only products read it: the precision decides their types."""
    dtype = helper.tensor_dtype_to_np_dtype(to)
    require(dtype in FLOATS or dtype.kind in "biu", f"it casts to {dtype}")
    if dtype == x.dtype:
        return g.tensor(x)
    if dtype not in FLOATS:
        y = g.map(f"{dtype.name}(x)", dtype, x=x)
        if isinstance(x, Tensor) and x.is_whole and x.buffer in g.input_names and np.can_cast(x.dtype, dtype):
            g.input_names[y.buffer] = g.input_names[x.buffer]
        return y
    y = g.tensor(x)._replace(dtype=dtype) if x.dtype in FLOATS else g.map("float32(x)", dtype, x=x)
    return y if dtype == FLOAT32 or g.source.feeds_products else g.map(f"{dtype.name}(x)", x=y)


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
    require(spatial and not training_mode and g.source.outputs == 1, "it is in training mode")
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


def _numbers(g: Builder, x: Argument) -> Tensor:
    require(x.dtype != np.float64, "its input is float64")
    return g.tensor(x)


def _inverse(divisor: Array) -> Array | None:
    """The reciprocals in float32, unless one is infinite."""
    with np.errstate(all="ignore"):
        inverse = np.asarray(1 / divisor.astype(np.float32))
    return None if np.isinf(inverse).any() else inverse
