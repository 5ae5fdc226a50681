"""How a filter or a pool slides along each spatial axis, and tensors seen as the images that kernels take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu.graph.builder import Argument, Builder, Ints, fits
from gpu.graph.ir import Window
from gpu.graph.tensors import CHANNELS_LAST, Array, Tensor


class WindowAxis(NamedTuple):
    """A window along one axis. `before` and `after` are the padding."""

    size: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def sources(self, length: int) -> Array:
        """[taps, positions]: the index that each tap reads, which is outside the input in the padding."""
        count = (length + self.before + self.after - self.reach) // self.stride + 1
        fits(count > 0, "its window is larger than its input")
        taps, starts = np.ogrid[: self.size, :count]
        return np.asarray(starts * self.stride - self.before + taps * self.dilation, np.int32)

    def transposed_sources(self, length: int) -> Array:
        """[taps, length]: the position whose tap reads each index, which is -1 or too large if none does."""
        taps, indices = np.ogrid[: self.size, :length]
        position, rest = np.divmod(indices + self.before - taps * self.dilation, self.stride)
        return np.where(rest == 0, np.maximum(position, -1), -1).astype(np.int32)


def window_axes(
    lengths: Ints, size: Ints, strides: Ints, pads: Ints, dilations: Ints, auto_pad: str = "NOTSET"
) -> list[WindowAxis]:
    """ONNX's window attributes, for an input of these spatial lengths."""
    rank = len(lengths)
    is_valid = 0 < rank == len(size) and {len(strides), len(dilations), len(pads) / 2} <= {0, rank}
    fits(
        is_valid and min(*size, *strides, *dilations, 1) > 0 <= min(pads, default=0),
        "its window is not valid",
    )
    pads, ones = pads or [0] * (2 * rank), [1] * rank
    axes = list(map(WindowAxis, size, strides or ones, pads[:rank], pads[rank:], dilations or ones))
    for index, (axis, length) in enumerate(zip(axes, lengths, strict=True)):
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = max(0, (length - 1) // axis.stride * axis.stride + axis.reach - length)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            axes[index] = axis._replace(before=before, after=total - before)
    return axes


def as_window(axes: Sequence[WindowAxis]) -> Window:
    """One or two axes as a window. A sequence is an image of one row."""
    return Window(*zip(*[WindowAxis(), *axes][-2:], strict=True))


def as_image(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x.viewed((*x.shape[:2], 1, x.shape[2]), (*x.strides[:2], 0, x.strides[2]))


def with_rank_of(x: Argument, image: Tensor) -> Tensor:
    return image if x.ndim == 4 else image.transposed((0, 1, 3))


def slices_as_batch(g: Builder, x: Tensor) -> Tensor:
    """[N, C, D, …] as [N × D, C, …]."""
    n, c, depth, *rest = x.shape
    return _viewed_or_packed(g, x.transposed((0, 2, 1, *range(3, x.ndim))), (n * depth, c, *rest))


def batch_as_slices(g: Builder, y: Tensor, n: int) -> Tensor:
    """[N × D, C, …] as [N, C, D, …]."""
    return g.reshape(y, (n, y.shape[0] // n, *y.shape[1:])).transposed((0, 2, 1, *range(3, y.ndim + 1)))


def slices_as_rows(g: Builder, x: Tensor) -> Tensor:
    """[N, C, D, …] as an image of D rows."""
    return _viewed_or_packed(g, x, (*x.shape[:3], math.prod(x.shape[3:])))


def _viewed_or_packed(g: Builder, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.reshaped(shape) or g.regrouped(x, shape, CHANNELS_LAST if len(shape) == 4 else (), "pack")
