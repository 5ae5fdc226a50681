"""Reductions, and the normalisations that are made of them."""

import math
from collections.abc import Callable

import numpy as np

from gpu.graph import ir
from gpu.graph.builder import (
    BOOL,
    Argument,
    Builder,
    Ints,
    along,
    axis_of,
    fits,
    integers,
    positions,
    require,
)
from gpu.graph.tensors import Tensor

_MAX_LRN_SIZE = 16


def reduction(kind: ir.Reduction, before: str = "", after: str = "") -> Callable[..., Tensor]:
    """A Reduce operator. `before` and `after` are formulas of x, for each element and for the result."""

    def operator(
        g: Builder, x: Argument, axes_input: Argument | None = None, *, axes: Ints = (), keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:  # fmt: skip
        named = integers(axes_input, axes) or ([] if noop_with_empty_axes else range(x.ndim))
        reduced = [axis_of(x, axis) for axis in named]
        if x.dtype.kind in "biu" and x.dtype != np.uint64 and kind != "mean" and not after:
            y = _reduce_integers(g, kind, g.map(before, x=x) if before else g.tensor(x), reduced)
        else:
            y = g.reduce(kind, g.map(before, x=g.floats(x)) if before else g.floats(x), reduced)
        return _dropping(g, g.map(after, x=y) if after else y, [] if keepdims else reduced)

    return operator


def global_pool(kind: ir.Reduction) -> Callable[..., Tensor]:
    def operator(g: Builder, x: Argument) -> Tensor:
        return g.reduce(kind, g.floats(x), range(2, x.ndim))

    return operator


def arg_extreme(key: str) -> Callable[..., Tensor]:
    """An operator that gives the first index at which `key`, a formula of x, is largest."""

    def operator(
        g: Builder, x: Argument, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        require(not select_last_index, "it selects the last index")
        axes = [axis_of(x, axis)]
        return _dropping(g, g.reduce("argmax", g.map(key, x=g.floats(x)), axes), [] if keepdims else axes)

    return operator


def softmax(log: bool) -> Callable[..., Tensor]:
    def operator(g: Builder, x: Argument, *, axis: int | None = None) -> Tensor:
        """Softmax. Before opset 13 it runs over all the axes from `axis` on."""
        is_old = g.source.opset < 13
        first = axis_of(x, (1 if is_old else -1) if axis is None else axis)
        rows = g.reshape(g.floats(x), (*x.shape[:first], math.prod(x.shape[first:])) if is_old else x.shape)
        return g.reshape(softmax_along(g, rows, first, log), x.shape)

    return operator


def softmax_along(g: Builder, x: Tensor, axis: int, log: bool = False) -> Tensor:
    y = g.new(x.shape, x.dtype, x.order)
    g.emit(ir.Softmax(axis, log), {"x": x}, {"y": y})
    return y


def layer_normalization(
    g: Builder, x: Argument, scale: Argument, b: Argument | None = None, *, axis: int = -1,
    epsilon: float = 1e-5, stash_type: int = 1,
) -> list[Tensor]:  # fmt: skip
    y, mean, variance = _standardise(g, g.floats(x), range(axis_of(x, axis), x.ndim), epsilon)
    y = g.map("y * scale + b", y=y, scale=scale, b=0 if b is None else b)
    return [y, mean, g.map("1 / sqrt(v + epsilon)", v=variance, epsilon=epsilon)]


def rms_normalization(
    g: Builder, x: Argument, scale: Argument, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    mean = g.reduce("mean", g.map("x * x", x=g.floats(x)), range(axis_of(x, axis), x.ndim))
    inverse = g.map("1 / sqrt(mean + epsilon)", mean=mean, epsilon=epsilon)
    return [g.map("x * inverse * scale", x=x, inverse=inverse, scale=scale), inverse]


def lrn(
    g: Builder, x: Argument, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(size <= _MAX_LRN_SIZE, f"it sums over more than {_MAX_LRN_SIZE} channels")
    taps = (f"fetch(x, c + {tap})" for tap in range(size))
    total = " + ".join(f"{tap} * {tap}" for tap in taps)
    text = f"fetch(x, c + {(size - 1) // 2}) * power(bias + share * ({total}), exponent)"
    first = along(x, 1, positions(x.shape[1]) - (size - 1) // 2)
    return g.fetch(g.floats(x), [1], text, c=first, bias=bias, share=alpha / size, exponent=-beta)


def instance_normalization(
    g: Builder, x: Argument, scale: Argument, b: Argument, *, epsilon: float = 1e-5
) -> Tensor:
    return _per_channel(g, _standardise(g, g.floats(x), range(2, x.ndim), epsilon)[0], scale, b)


def group_normalization(
    g: Builder, x: Argument, scale: Argument, b: Argument, *, num_groups: int, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:  # fmt: skip
    """GroupNormalization. Before opset 21 the scale and the bias are one for each group."""
    fits(x.ndim > 1 and x.shape[1] % num_groups == 0, f"{list(x.shape)} does not have {num_groups} groups")
    groups = g.reshape(g.floats(x), (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = _standardise(g, groups, range(2, groups.ndim), epsilon)[0]
    return g.reshape(_per_channel(g, y, scale, b, (num_groups, scale.size // num_groups)), x.shape)


def lp_normalization(g: Builder, x: Argument, *, axis: int = -1, p: int = 2) -> Tensor:
    total = g.reduce("sum", g.map("x * x" if p == 2 else "abs(x)", x=g.floats(x)), [axis_of(x, axis)])
    return g.map(f"where(total == 0, 0, x / {'sqrt(total)' if p == 2 else 'total'})", x=x, total=total)


def _reduce_integers(g: Builder, kind: ir.Reduction, x: Tensor, axes: Ints) -> Tensor:
    """The kernel finds a minimum by negating, which would overflow; the complement does not."""
    if kind != "min":
        return g.reduce(kind, x, axes)
    text = "~x" if x.dtype == BOOL else "complement(x)"
    return g.map(text, x=g.reduce("max", g.map(text, x=x), axes))


def _standardise(g: Builder, x: Tensor, axes: Ints, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """x with zero mean and unit variance, then the mean and the variance. The variance is taken about the
    mean, since a difference of large sums would lose its digits."""
    mean = g.reduce("mean", x, axes)
    variance = g.reduce("mean", g.map("(x - mean) * (x - mean)", x=x, mean=mean), axes)
    return (
        g.map("(x - mean) * (1 / sqrt(v + epsilon))", x=x, mean=mean, v=variance, epsilon=epsilon),
        mean,
        variance,
    )


def _per_channel(g: Builder, y: Tensor, scale: Argument, b: Argument, channels: Ints = ()) -> Tensor:
    shape = (*(channels or [scale.size]), *[1] * (y.ndim - 1 - (len(channels) or 1)))
    return g.map("y * scale + b", y=y, scale=g.reshape(scale, shape), b=g.reshape(b, shape))


def _dropping(g: Builder, x: Tensor, axes: Ints) -> Tensor:
    return g.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in axes])
