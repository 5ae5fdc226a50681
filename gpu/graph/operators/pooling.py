"""Pools. One over a volume is one over its slices, and then one along its depth."""

from collections.abc import Sequence
from typing import Literal

from gpu.graph import ir
from gpu.graph.builder import Argument, Builder, Ints, require
from gpu.graph.operators.windows import (
    WindowAxis,
    as_image,
    as_window,
    batch_as_slices,
    slices_as_batch,
    slices_as_rows,
    window_axes,
    with_rank_of,
)
from gpu.graph.tensors import CHANNELS_LAST, Tensor


def max_pool(
    g: Builder, x: Argument, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Ints = (), pads: Ints = (), storage_order: int = 0, strides: Ints = (),
) -> Tensor:  # fmt: skip
    axes = window_axes(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    return _pool(g, g.floats(x), "max", axes, bool(ceil_mode))


def average_pool(
    g: Builder, x: Argument, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    axes = window_axes(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    return _pool(g, g.floats(x), "padded_mean" if count_include_pad else "mean", axes, bool(ceil_mode))


def _pool(
    g: Builder, x: Tensor, kind: Literal["max", "mean", "padded_mean"], axes: Sequence[WindowAxis], ceil: bool
) -> Tensor:
    if len(axes) > 2:
        if any(axis != WindowAxis() for axis in axes[1:]):
            x = batch_as_slices(g, _pool(g, slices_as_batch(g, x), kind, axes[1:], ceil), x.shape[0])
        if axes[0] == WindowAxis():
            return x
        y = _pool(g, slices_as_rows(g, x), kind, [axes[0], WindowAxis()], ceil)
        return g.reshape(y, (*y.shape[:3], *x.shape[3:]))
    # ONNX Runtime gives some such windows an output, and models depend on it.
    require(
        all(n + axis.before + axis.after >= axis.reach for n, axis in zip(x.shape[2:], axes, strict=True)),
        "its window is larger than its input",
    )
    image, window = as_image(x), as_window(axes)
    y = g.new(tuple(window.output(ir.Shape(*image.shape), x.shape[1], ceil)), x.dtype, CHANNELS_LAST)
    g.emit(ir.Pool(kind, window), {"x": g.channels_last(image)}, {"y": y})
    return with_rank_of(x, y)
