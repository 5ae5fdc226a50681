"""Convolutions. One over a volume becomes one over images, with the taps along the depth as channels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu.graph import ir
from gpu.graph.builder import Argument, Builder, Ints, channels_last_order, fits, require
from gpu.graph.ir import Shape, Window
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
from gpu.graph.tensors import CHANNELS_LAST, Array, Tensor


def conv(
    g: Builder, x: Argument, w: Argument, b: Argument | None = None, *, auto_pad: str = "NOTSET",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    source, axes = g.floats(x), window_axes(x.shape[2:], w.shape[2:], strides, pads, dilations, auto_pad)
    fits(w.shape[1] * group == x.shape[1] and w.shape[0] % group == 0, misfit(x, w))
    fits(tuple(kernel_shape) in ((), w.shape[2:]), "its kernel_shape does not fit its weights")
    if source in g.zero_padded:
        source, added = g.zero_padded[source]
        axes = [
            axis._replace(before=axis.before + added[i], after=axis.after + added[x.ndim + i])
            for i, axis in enumerate(axes, 2)
        ]
    bias = constant_bias(b, w.shape[0])
    is_doubled = source in g.doubled and group == 1 and not g.source.weight_parameters
    y = _conv_of_doubled(g, source, w, axes, bias) if is_doubled else None
    return with_computed_bias(g, y or _conv(g, source, w, axes, bias, group), b)


def conv_transpose(
    g: Builder, x: Argument, w: Argument, b: Argument | None = None, *, auto_pad: str = "NOTSET",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), output_padding: Ints = (),
    output_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    axes, sizes = window_axes(x.shape[2:], w.shape[2:], strides, pads, dilations), []
    fits(w.shape[0] == x.shape[1] and w.shape[0] % group == 0, misfit(x, w))
    for i, (axis, length) in enumerate(zip(axes, x.shape[2:], strict=True)):
        full = (length - 1) * axis.stride + axis.reach + (output_padding[i] if output_padding else 0)
        size = full - axis.before - axis.after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[i - len(axes)] if output_shape else min(full, length * axis.stride)
            axes[i] = axis._replace(before=(max(0, full - size) + (auto_pad != "SAME_UPPER")) // 2)
        fits(size > 0, "its output would be empty")
        sizes.append(size)
    bias = constant_bias(b, w.shape[1] * group)
    return with_computed_bias(g, _conv_transpose(g, g.floats(x), w, axes, sizes, bias, group), b)


def convolve(
    g: Builder,
    x: Tensor,
    w: Argument,
    window: Window,
    bias: Array,
    groups: int,
    phases: ir.Phases | None = None,
    size: Ints = (),
) -> Tensor:
    """Emits the convolution of an image. With `phases`, the result is an interleaved one of that `size`."""
    shape = window.output(Shape(*x.shape), w.shape[0])
    fits(min(shape) > 0, "its window is larger than its input")
    require(groups == 1 or x.shape[0] < 1 << 16, "it has too many images for one launch")
    weight = np.broadcast_to(np.float32(0), w.shape) if isinstance(w, Tensor) else w
    op = ir.Conv(
        weight, window, ir.Epilogue(np.ones(len(weight)), bias), groups, isinstance(w, Tensor), phases=phases
    )
    if not isinstance(w, Tensor) and (parameters := g.source.weight_parameters):
        quantization = g.derived(w, "quantization", lambda: _weight_quantization(weight, *parameters))
        op = replace(op, weight_quantization=quantization)
    few_channels = x.shape[1] < 4 and groups == 1 and window.taps > 1 and not op.has_computed_weight
    reads = {"x": g.four_channels(x) if few_channels else g.channels_last(x)}
    if isinstance(w, Tensor):
        filters = w.transposed((1, 0, 2, 3)) if op.is_depthwise else w
        reads["w"] = g.copy(filters, g.new(filters.shape, w.dtype, CHANNELS_LAST), "pack_weights")
    if phases:
        shape = Shape(shape.n, shape.c // (phases.down * phases.across), *size)
    y = g.new(tuple(shape), x.dtype, CHANNELS_LAST)
    g.emit(op, reads, {"y": y})
    return y


def constant_bias(b: Argument | None, channels: int) -> Array:
    fits(b is None or b.shape == (channels,), "its bias does not fit its weights")
    return np.zeros(channels) if b is None or isinstance(b, Tensor) else b.astype(np.float64)


def with_computed_bias(g: Builder, y: Tensor, b: Argument | None) -> Tensor:
    return g.map("y + b", y=y, b=g.reshape(b, (b.size, *[1] * (y.ndim - 2)))) if isinstance(b, Tensor) else y


def misfit(x: Argument, weight: Argument) -> str:
    return f"weights of {list(weight.shape)} do not fit an input of {list(x.shape)}"


def _weight_quantization(filters: Array, scale: Array, zero: Array) -> ir.WeightQuantization | None:
    """The filters' own scales, if a file's are for each filter and make 8-bit integers of them all."""
    if len(filters) % scale.size or not (scale > 0).all():
        return None
    scales = np.resize(scale.astype(np.float32), len(filters))
    steps = filters.reshape(len(filters), -1) / scales[:, None]
    whole, stated = (
        np.rint(steps),
        np.resize(zero.astype(np.int32) - 128 * (zero.dtype == np.uint8), len(filters)),
    )
    # Weights that were dequantised to 16 bits are off by a little.
    if np.abs(steps - whole).max() <= 0.125:
        for zeros in (np.zeros_like(stated), stated):
            if (
                (whole.min(1) + zeros >= -128).all()
                and (whole.max(1) + zeros <= 127).all()
                and abs(zeros).max() <= 128
            ):
                return ir.WeightQuantization(scales, zeros)
    return None


def _conv(g: Builder, x: Tensor, w: Argument, axes: Sequence[WindowAxis], bias: Array, groups: int) -> Tensor:
    k, c, depth, *taps = w.shape
    if len(axes) <= 2:
        return with_rank_of(x, convolve(g, as_image(x), _filters(w), as_window(axes), bias, groups))
    if all(axis == WindowAxis() for axis in axes[1:]):
        column = g.rearranged(w, (k, c, depth), (0, 1, 2), (k, c, depth, 1))
        y = convolve(g, slices_as_rows(g, x), column, as_window(axes[:2]), bias, groups)
        return g.reshape(y, (*y.shape[:3], *x.shape[3:]))
    slices = _unfolded(g, x, axes[0].sources(x.shape[2]), groups)
    flat = g.rearranged(w, (k, c, depth, math.prod(taps)), (0, 2, 1, 3), (k, depth * c, *taps))
    return batch_as_slices(g, _conv(g, slices, flat, axes[1:], bias, groups), x.shape[0])


def _conv_of_doubled(
    g: Builder, x: Tensor, w: Argument, axes: Sequence[WindowAxis], bias: Array
) -> Tensor | None:
    """The convolution of a nearest ×2 Resize, as a transposed one of its source. For a 3×3 filter that takes
    4 products in place of 9, since taps that meet the same source pixel are added beforehand."""
    if isinstance(w, Tensor) or any(a.reach != a.size or a.stride > 1 or a.before >= a.size for a in axes):
        return None

    def spread() -> Array:
        flipped = np.pad(w[:, :, ::-1, ::-1].astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
        rows = flipped[:, :, 1:] + flipped[:, :, :-1]
        return np.asarray(rows[..., 1:] + rows[..., :-1], np.float32).swapaxes(0, 1)

    sizes = [length + a.before + a.after - a.size + 1 for a, length in zip(axes, x.shape[2:], strict=True)]
    fits(min(sizes) > 0, "its window is larger than its input")
    transposed = [WindowAxis(a.size + 1, 2, a.size - 1 - a.before) for a in axes]
    return _conv_transpose(g, g.doubled[x], g.derived(w, "spread", spread), transposed, sizes, bias, 1)


def _conv_transpose(
    g: Builder, x: Tensor, w: Argument, axes: Sequence[WindowAxis], sizes: Ints, bias: Array, groups: int
) -> Tensor:
    """A convolution with filters for each phase of the stride, and interleaved outputs."""
    if len(axes) > 2:
        c, k, depth, *taps = w.shape
        slices = _unfolded(g, x, axes[0].transposed_sources(sizes[0]), groups)
        split = (groups, c // groups, k, depth, math.prod(taps))
        flat = g.rearranged(w, split, (0, 3, 1, 2, 4), (depth * c, k, *taps))
        return batch_as_slices(
            g, _conv_transpose(g, slices, flat, axes[1:], sizes[1:], bias, groups), x.shape[0]
        )
    image, axes, sizes = as_image(x), [WindowAxis(), *axes][-2:], [1, *sizes][-2:]
    filters, plain, kept = _phase_filters(g, w, axes, groups), [], []
    for axis, length, size, count in zip(axes, image.shape[2:], sizes, filters.shape[2:], strict=True):
        # The convolution gives the whole phases that cover what is kept.
        skipped = min(axis.before // axis.stride, count - 1)
        after = max(0, -(-(axis.before + size) // axis.stride) - length)
        plain.append(WindowAxis(count, 1, count - 1 - skipped, after))
        kept.append(range(first := axis.before - skipped * axis.stride, first + size))
    down, across = (axis.stride for axis in axes)
    repeated = np.repeat(bias.reshape(groups, 1, -1), down * across, 1).ravel()
    if groups == 1 and down * across > 1:
        order = ir.Phases(down, across, kept[0].start, kept[1].start)
        return with_rank_of(x, convolve(g, image, filters, as_window(plain), repeated, 1, order, sizes))
    phases = convolve(g, image, filters, as_window(plain), repeated, groups)
    n, _, high, wide = phases.shape
    parts = g.reshape(phases, (n, groups, down, across, w.shape[1], high, wide))
    shape = (n, len(bias), high * down, wide * across)
    y = g.regrouped(parts.transposed((0, 1, 4, 5, 2, 6, 3)), shape, CHANNELS_LAST, "interleave")
    return with_rank_of(x, y.sliced(2, kept[0]).sliced(3, kept[1]))


def _unfolded(g: Builder, x: Tensor, sources: Array, groups: int) -> Tensor:
    """[N, C, D, …] as [N × positions, groups × taps × C of a group, …], from the slices in `sources`."""
    (n, c, depth, *rest), (taps, count) = x.shape, sources.shape
    if np.array_equal(sources, [range(depth)]):
        return slices_as_batch(g, x)
    split = g.reshape(x, (n, groups, 1, c // groups, depth, *rest))
    picked = g.fetch(split, [4], "fetch(x, i)", i=sources.reshape(taps, 1, count, *[1] * len(rest)))
    shape = (n * count, taps * c, *rest)
    parts = picked.transposed((0, 4, 1, 2, 3, *range(5, picked.ndim)))
    return g.regrouped(parts, shape, channels_last_order(len(shape)), "unfold")


def _phase_filters(g: Builder, w: Argument, axes: Sequence[WindowAxis], groups: int) -> Argument:
    """A ConvTranspose's weights as [groups × phases × out of a group, in of a group, taps…]."""
    rows, columns = map(_phase_taps, axes)
    split = (groups, w.shape[0] // groups, w.shape[1], *(axis.size for axis in axes))
    shape = (groups * len(rows) * len(columns) * split[2], split[1], rows.shape[1], columns.shape[1])
    if isinstance(w, Tensor):
        source = g.reshape(w, (groups, 1, 1, *split[1:])).transposed((0, 1, 2, 4, 3, 5, 6))
        i, j = rows[:, None, None, None, :, None], columns[:, None, None, None]
        return g.reshape(g.fetch(source, [5, 6], "fetch(x, i, j)", i=i, j=j), shape)

    def reorder() -> Array:
        padded = np.pad(w.reshape(split), [(0, 0)] * 3 + [(0, 1)] * 2)
        picked = padded[..., rows[:, None, :, None], columns[:, None]]
        return picked.transpose(0, 3, 4, 2, 1, 5, 6).reshape(shape)

    return g.derived(w, "phases", reorder)


def _phase_taps(axis: WindowAxis) -> Array:
    """[phases, taps]: the ConvTranspose's tap that each of a phase's own is, or -1."""
    phase, tap = np.ogrid[: axis.stride, : -(-axis.reach // axis.stride)]
    index, rest = np.divmod(tap[:, ::-1] * axis.stride + phase, axis.dilation)
    return np.where((rest == 0) & (index < axis.size), index, -1).astype(np.int32)


def _filters(w: Argument) -> Argument:
    return as_image(w) if isinstance(w, Tensor) else w if w.ndim == 4 else w[:, :, None]
