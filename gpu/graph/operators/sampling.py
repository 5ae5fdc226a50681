"""Operators that sample an image at computed coordinates, and Col2Im."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gpu.graph import ir
from gpu.graph.builder import FLOAT32, Argument, Builder, Ints, fits, integers, require
from gpu.graph.operators.convolution import constant_bias, convolve, misfit, with_computed_bias
from gpu.graph.operators.windows import window_axes
from gpu.graph.tensors import CHANNELS_LAST, Tensor

# The formulas of each tap's index and weight, along one axis.
_Taps = Sequence[tuple[str, str]]
_PADDED = {
    "zeros": "{i}",
    "border": "minimum(maximum({i}, 0), last{a})",
    "reflection": "minimum({wrapped}, mirror{a} - {wrapped})",
}


def grid_sample(
    g: Builder, x: Argument, grid: Argument, *, align_corners: int = 0, mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:  # fmt: skip
    rank, mode = x.ndim - 2, mode.removeprefix("bi")
    fits(
        grid.ndim == x.ndim and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank), "its grid does not fit"
    )
    require(mode in ("nearest", "linear") or (mode == "cubic" and rank <= 2), f"its mode is {mode}")
    require(padding_mode in _PADDED, f"it pads by {padding_mode}")
    points = g.floats(grid).transposed((0, -1, *range(1, rank + 1)))
    named: dict[str, Argument | float] = {}
    axes = []
    for a, length in enumerate(x.shape[2:]):
        named[f"p{a}"] = points.sliced(1, range(rank - 1 - a, rank - a))
        named |= {f"last{a}": length - 1} if align_corners or padding_mode == "border" else {}
        named |= {} if align_corners else {f"n{a}": length}
        if padding_mode == "reflection":
            period = max(1, 2 * (length - align_corners))
            named |= {f"period{a}": period, f"mirror{a}": period - 1 + align_corners}
        # `mul_rn` rounds as the host does, and for the nearest pixel the last bit can decide.
        at = (
            f"mul_rn((p{a} + 1) * 0.5, last{a})" if align_corners else f"((mul_rn(p{a} + 1, n{a}) - 1) * 0.5)"
        )
        axes.append([(_padded(index, a, padding_mode), weight) for index, weight in _taps(at, mode)])
    return g.fetch(g.floats(x), range(2, x.ndim), _weighted_sum(axes), **named)


def deform_conv(
    g: Builder, x: Argument, w: Argument, offset: Argument, b: Argument | None = None,
    mask: Argument | None = None, *, dilations: Ints = (), group: int = 1, kernel_shape: Ints = (),
    offset_group: int = 1, pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    """DeformConv, as a 1×1 convolution of what each tap samples."""
    windows = window_axes(x.shape[2:], w.shape[2:], strides, pads, dilations)
    require(x.ndim == 4, "it does not have two spatial axes")
    (n, c, *lengths), (k, each, high, wide) = x.shape, w.shape
    fits(each * group == c and k % group == 0 and c % offset_group == 0, misfit(x, w))
    rows, columns = (
        axis.sources(length).astype(FLOAT32) for axis, length in zip(windows, lengths, strict=True)
    )
    taps, size = high * wide, (rows.shape[1], columns.shape[1])
    offsets = g.reshape(g.floats(offset), (n, offset_group, taps, 2, *size)).transposed((0, 1, 3, 2, 4, 5))
    named: dict[str, Argument] = {"dy": offsets.sliced(2, range(1)), "dx": offsets.sliced(2, range(1, 2))}
    named |= {"row": np.repeat(rows, wide, 0)[:, :, None], "column": np.tile(columns, (high, 1))[:, None]}
    text = _weighted_sum([_taps("(row + dy)", "linear"), _taps("(column + dx)", "linear")])
    if mask is not None:
        text, named["mask"] = f"({text}) * mask", g.reshape(mask, (n, offset_group, 1, taps, *size))
    source = g.reshape(g.channels_last(g.floats(x)), (n, offset_group, c // offset_group, 1, *lengths))
    sampled = g.reshape(g.fetch(source, [4, 5], text, **named), (n, group, each, taps, *size))
    patches = g.regrouped(sampled.transposed((0, 1, 3, 2, 4, 5)), (n, taps * c, *size), CHANNELS_LAST)
    filters = g.rearranged(w, (k, each, taps), (0, 2, 1), (k, taps * each, 1, 1))
    return with_computed_bias(g, convolve(g, patches, filters, ir.Window(), constant_bias(b, k), group), b)


def roi_align(
    g: Builder, x: Argument, rois: Argument, batch_indices: Argument, *,
    coordinate_transformation_mode: str = "", mode: str = "avg", output_height: int = 1,
    output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0,
) -> Tensor:  # fmt: skip
    fits(x.ndim == 4 and rois.shape == (batch_indices.size, 4), "its regions do not fit its batch indices")
    is_centred = (coordinate_transformation_mode or "half_pixel" * (g.source.opset >= 16)) == "half_pixel"
    first, last = (g.floats(rois).sliced(1, range(start, start + 2)) for start in (0, 2))
    low, high = (
        g.map("mul_rn(p, scale) - shift", p=p, scale=spatial_scale, shift=0.5 * is_centred)
        for p in (first, last)
    )
    text = f"div_rn({'high - low' if is_centred else 'maximum(high - low, 1)'}, count)"
    sizes = g.map(text, high=high, low=low, count=np.array([output_width, output_height], FLOAT32))
    bins = g.new(rois.shape, FLOAT32, exact=True)
    g.copy(low, bins.sliced(1, range(2)))
    g.copy(sizes, bins.sliced(1, range(2, 4)))
    reads = {"x": g.channels_last(g.floats(x)), "bins": bins, "images": g.row_major(g.tensor(batch_indices))}
    y = g.new((rois.shape[0], x.shape[1], output_height, output_width), x.dtype, CHANNELS_LAST)
    g.emit(ir.RoiAlign(max(0, sampling_ratio), mode == "max"), reads, {"y": y})
    return y


def col2im(
    g: Builder, x: Argument, image_shape: Argument, block_shape: Argument, *, dilations: Ints = (),
    pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    """Col2Im, one axis at a time: each pixel adds up the taps that cover it."""
    lengths, taps = integers(image_shape), integers(block_shape)
    axes, rank = window_axes(lengths, taps, strides, pads, dilations), len(lengths)
    blocks = [axis.sources(length).shape[1] for axis, length in zip(axes, lengths, strict=True)]
    channels = x.shape[1] // math.prod(taps)
    y = g.reshape(g.floats(x), (x.shape[0], channels, *taps, *blocks))
    for a, (axis, length) in enumerate(zip(axes, lengths, strict=True)):
        table = axis.transposed_sources(length).reshape(
            axis.size, *[1] * (rank - 1), length, *[1] * (rank - 1 - a)
        )
        y = g.reduce("sum", g.fetch(y, [2 + rank + a], "fetch(x, i)", i=table), [2 + a])
    return g.reshape(y, (x.shape[0], channels, *lengths))


def _taps(at: str, mode: str) -> _Taps:
    """The taps around a coordinate. The cubic is that of coefficient -0.75."""
    if mode == "nearest":
        return [(f"round({at})", "")]
    low = f"floor({at})"
    near, far = f"({at} - {low})", f"(1 - ({at} - {low}))"
    if mode == "linear":
        return [(low, far), (f"({low} + 1)", near)]
    inner, outer = "((1.25 * {0} - 2.25) * {0} * {0} + 1)", "(0.75 * {0} * ({0} - 1) * (1 - {0}))"
    weights = outer.format(near), inner.format(near), inner.format(far), outer.format(far)
    return list(zip([f"({low} - 1)", low, f"({low} + 1)", f"({low} + 2)"], weights, strict=True))


def _padded(index: str, axis: int, padding_mode: str) -> str:
    wrapped = f"({index} - floor(({index} + 0.5) / period{axis}) * period{axis})"
    return _PADDED[padding_mode].format(i=index, a=axis, wrapped=wrapped)


def _weighted_sum(axes: Sequence[_Taps]) -> str:
    return " + ".join(
        " * ".join(
            [f"fetch(x, {', '.join(index for index, _ in taps)})", *(weight for _, weight in taps if weight)]
        )
        for taps in itertools.product(*axes)
    )
