"""Convolutions, pools and matrix products. A sequence is an image of one row."""

import math
from dataclasses import replace

import numpy as np

from gpu.graph import ir
from gpu.graph.builder import Argument, Builder, Ints, broadcast, constant, fits, require
from gpu.graph.ir import Shape, Window
from gpu.graph.tensors import CHANNELS_LAST, Array, Tensor


def conv(
    g: Builder, x: Argument, w: Argument, b: Argument | None = None, *, auto_pad: str = "NOTSET",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    source, weight = g.floats(x), constant(w)
    window = _window(source, weight.shape[2:], strides, pads, dilations, auto_pad)
    fits(weight.shape[1] * group == x.shape[1] and len(weight) % group == 0, _misfit(x, weight))
    fits(tuple(kernel_shape) in ((), weight.shape[2:]), "its kernel_shape does not fit its weights")
    if source in g.zero_padded:
        source, added = g.zero_padded[source]
        (top, left), (bottom, right) = _pair(added[2 : x.ndim], 0), _pair(added[x.ndim + 2 :], 0)
        before, after = window.pad_before, window.pad_after
        window = replace(window, pad_before=(before[0] + top, before[1] + left))
        window = replace(window, pad_after=(after[0] + bottom, after[1] + right))
    filters = weight if weight.ndim == 4 else weight[:, :, None]
    return _like(x, _convolve(g, _image(source), filters, window, _bias(b, len(weight)), group))


def conv_transpose(
    g: Builder, x: Argument, w: Argument, b: Argument | None = None, *, auto_pad: str = "NOTSET",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), output_padding: Ints = (),
    output_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    """ConvTranspose as a convolution with filters for each phase of the stride, and interleaved outputs."""
    weight = constant(w)
    window = _window(g.floats(x), weight.shape[2:], strides, pads, dilations, "NOTSET")
    fits(len(weight) == x.shape[1] and len(weight) % group == 0, _misfit(x, weight))
    image, stride, channels = _image(g.floats(x)), window.stride, weight.shape[1] * group
    filters = g.derived(weight, "phases", lambda: _phase_filters(weight, window, group))
    kept, before, after = [], [], []
    for axis, length in enumerate(image.shape[2:]):
        step, taps = stride[axis], filters.shape[2 + axis]
        full = (length - 1) * step + window.reach(axis) + _pair(output_padding, 0)[axis]
        first, size = window.pad_before[axis], full - window.pad_before[axis] - window.pad_after[axis]
        if output_shape or auto_pad.startswith("SAME"):
            size = _pair(output_shape[2 - x.ndim :], 1)[axis] if output_shape else min(full, length * step)
            first = (max(0, full - size) + (auto_pad != "SAME_UPPER")) // 2
        fits(size > 0, "its output would be empty")
        # The convolution gives the whole phases that cover what is kept.
        skipped = min(first // step, taps - 1)
        before.append(taps - 1 - skipped)
        after.append(max(0, -(-(first + size) // step) - length))
        kept.append(range(first - skipped * step, first - skipped * step + size))
    bias = np.repeat(_bias(b, channels).reshape(group, 1, -1), math.prod(stride), 1).ravel()
    plain = Window(_pair(filters.shape[2:], 1), (1, 1), _pair(before, 0), _pair(after, 0))
    phases = _convolve(g, image, filters, plain, bias, group)
    n, _, h, wide = phases.shape
    y = g.new((n, channels, h * stride[0], wide * stride[1]), x.dtype, CHANNELS_LAST)
    parts = g.reshape(phases, (n, group, *stride, -(-channels // group), h, wide)).transposed(
        (0, 1, 4, 5, 2, 6, 3)
    )
    g.copy(parts, g.reshape(y, parts.shape), "interleave")
    return _like(x, y.sliced(2, kept[0]).sliced(3, kept[1]))


def gemm(
    g: Builder, a: Argument, b: Argument, c: Argument | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,  # noqa: N803
) -> Tensor:  # fmt: skip
    fits(a.ndim == b.ndim == 2, "its inputs are no matrices")
    y = matmul(g, _flipped(a) if transA else a, _flipped(b) if transB else b)
    y = y if alpha == 1 else g.map("y * alpha", y=y, alpha=alpha)
    return y if c is None else g.map("y + c" if beta == 1 else "y + c * beta", y=y, c=c, beta=beta)


def matmul(g: Builder, a: Argument, b: Argument) -> Tensor:
    """MatMul. By a constant matrix, it is a 1×1 convolution with a pixel for each row."""
    left = g.floats(a)
    fits(a.ndim and b.ndim and a.shape[-1] == b.shape[max(0, b.ndim - 2)], _misfit(a, b))
    if not isinstance(b, Tensor) and b.ndim == 2:
        images = a.shape[0] if a.ndim > 1 else 1
        image = g.reshape(left, (images, 1, a.size // images // len(b), len(b))).transposed((0, 3, 1, 2))
        y = _convolve(g, image, b.T[:, :, None, None], Window(), np.zeros(b.shape[1]), 1)
        return g.reshape(y.transposed(CHANNELS_LAST), (*a.shape[:-1], b.shape[1]))
    left = left if a.ndim > 1 else g.reshape(a, (1, a.size))
    right = g.floats(b) if b.ndim > 1 else g.reshape(b, (b.size, 1))
    batch = broadcast(left.shape[:-2], right.shape[:-2])
    y = g.new((*batch, left.shape[-2], right.shape[-1]), a.dtype)
    reads = {"a": left.expanded(batch + left.shape[-2:]), "b": right.expanded(batch + right.shape[-2:])}
    g.emit(ir.MatMul(), reads, {"y": y})
    return g.reshape(y, batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ()))


def max_pool(
    g: Builder, x: Argument, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Ints = (), pads: Ints = (), storage_order: int = 0, strides: Ints = (),
) -> Tensor:  # fmt: skip
    window = _window(g.floats(x), kernel_shape, strides, pads, dilations, auto_pad)
    return _pool(g, g.floats(x), ir.Pool("max", window), ceil_mode)


def average_pool(
    g: Builder, x: Argument, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Tensor:  # fmt: skip
    window = _window(g.floats(x), kernel_shape, strides, pads, dilations, auto_pad)
    return _pool(g, g.floats(x), ir.Pool("padded_mean" if count_include_pad else "mean", window), ceil_mode)


def _convolve(g: Builder, x: Tensor, weight: Array, window: Window, bias: Array, groups: int) -> Tensor:
    shape = _output(window, x, len(weight))
    require(groups == 1 or x.shape[0] < 1 << 16, "it has too many images for one launch")
    few_channels = x.shape[1] < 4 and groups == 1 and window.taps > 1
    x = g.four_channels(x) if few_channels else g.channels_last(x)
    y = g.new(shape, x.dtype, CHANNELS_LAST)
    g.emit(ir.Conv(weight, window, ir.Epilogue(np.ones(len(weight)), bias), groups), {"x": x}, {"y": y})
    return y


def _pool(g: Builder, x: Tensor, pool: ir.Pool, ceil_mode: int) -> Tensor:
    image, window = _image(x), pool.window
    covered = (n + window.pad_before[a] + window.pad_after[a] for a, n in enumerate(image.shape[2:]))
    # ONNX Runtime gives some such windows an output, and models depend on it.
    require(all(n >= window.reach(a) for a, n in enumerate(covered)), "its window is larger than its input")
    y = g.new(_output(window, image, x.shape[1], bool(ceil_mode)), x.dtype, CHANNELS_LAST)
    g.emit(pool, {"x": g.channels_last(image)}, {"y": y})
    return _like(x, y)


def _output(window: Window, x: Tensor, channels: int, ceil_mode: bool = False) -> tuple[int, ...]:
    shape = window.output(Shape(*x.shape), channels, ceil_mode)
    fits(min(shape) > 0, "its window is larger than its input")
    return tuple(shape)


def _window(x: Tensor, size: Ints, strides: Ints, pads: Ints, dilations: Ints, auto_pad: str) -> Window:
    require(x.ndim in (3, 4), "it has neither one nor two spatial axes")
    rank = x.ndim - 2
    valid = len(size) == rank and {len(strides), len(dilations), len(pads) / 2} <= {0, rank}
    fits(
        valid and min(*size, *strides, *dilations, 1) > 0 and min(pads, default=0) >= 0,
        "its window is not valid",
    )
    before, after, stride = _pair(pads[:rank], 0), _pair(pads[rank:], 0), _pair(strides, 1)
    window = Window(_pair(size, 1), stride, before, after, _pair(dilations, 1))
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
        return window
    totals = [
        max(0, (length - 1) // stride[axis] * stride[axis] + window.reach(axis) - length)
        for axis, length in enumerate(_pair(x.shape[2:], 1))
    ]
    before = _pair([(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals], 0)
    return replace(window, pad_before=before, pad_after=(totals[0] - before[0], totals[1] - before[1]))


def _phase_filters(weight: Array, window: Window, groups: int) -> Array:
    """Reorders a ConvTranspose's weights to [group × phases × out of a group, in of a group, taps…]."""
    (rows, columns), (down, across) = window.stride, window.dilation
    high, wide = -(-window.reach(0) // rows), -(-window.reach(1) // columns)
    spread = np.zeros((*weight.shape[:2], high * rows, wide * columns), weight.dtype)
    spread[..., : window.reach(0) : down, : window.reach(1) : across] = weight.reshape(
        *weight.shape[:2], *window.size
    )
    split = spread.reshape(groups, -1, weight.shape[1], high, rows, wide, columns)[:, :, :, ::-1, :, ::-1]
    return split.transpose(0, 4, 6, 2, 1, 3, 5).reshape(-1, len(weight) // groups, high, wide)


def _pair(values: Ints, missing: int) -> tuple[int, int]:
    height, width = (missing, missing, *values)[-2:]
    return height, width


def _image(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x.viewed((*x.shape[:2], 1, x.shape[2]), (*x.strides[:2], 0, x.strides[2]))


def _like(x: Argument, image: Tensor) -> Tensor:
    return image if x.ndim == 4 else image.transposed((0, 1, 3))


def _flipped(matrix: Argument) -> Argument:
    return matrix.transposed((1, 0)) if isinstance(matrix, Tensor) else matrix.T


def _bias(b: Argument | None, channels: int) -> Array:
    fits(b is None or b.shape == (channels,), "its bias does not fit its weights")
    return np.zeros(channels) if b is None else constant(b).astype(np.float64)


def _misfit(x: Argument, weight: Argument) -> str:
    return f"weights of {list(weight.shape)} do not fit an input of {list(x.shape)}"
