"""Tensors as views of buffers, so that a transpose, a slice or most reshapes move no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Dims = tuple[int, ...]

CHANNELS_LAST = (0, 2, 3, 1)
# Elements in the widest load of 16-bit numbers.
VECTOR = 8
# The kernels index with 32 bits, and a tile may reach a little past the end of its tensor.
MAX_ELEMENTS = 2**31 - 2**24


class Quantization(NamedTuple):
    """What 8-bit integers stand for: `(q - zero_point) * scale`, with q and the zero point signed."""

    scale: float
    zero_point: int


@dataclass(eq=False, slots=True)
class Buffer:
    """Storage for `size` elements on the device. With no `dtype` they are floats of the plan's width.

    A constant has `values`. A value on the host has the name `host`, and no place on the device.
    With a `quantization`, it holds only numbers that 8 bits stand for. `name` is that of the ONNX value.
    """

    size: int
    dtype: str | None = None
    values: Array | None = None
    host: str | None = None
    quantization: Quantization | None = None
    name: str = ""


class Tensor(NamedTuple):
    """A view of a buffer, with ONNX's shape and type. Strides count elements, and are 0 at a length of 1."""

    buffer: Buffer
    shape: Dims
    strides: Dims
    offset: int
    dtype: np.dtype[Any]

    @classmethod
    def dense(cls, buffer: Buffer, shape: Dims, dtype: np.dtype[Any], order: Sequence[int] = ()) -> "Tensor":
        """A view with no gaps. `order` lists the axes from the slowest; by default they are row-major."""
        return cls(buffer, shape, _dense_strides(shape, tuple(order)), 0, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Dims:
        """The axes from the slowest to the fastest. One without a stride stays beside its neighbour."""
        return _order(self.strides)

    @property
    def is_whole(self) -> bool:
        """Whether it has each element of its buffer once."""
        covered = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != covered:
                return False
            covered *= length
        return covered == self.buffer.size

    @property
    def is_row_major(self) -> bool:
        return self.size == self.buffer.size and self == Tensor.dense(self.buffer, self.shape, self.dtype)

    @property
    def pitch(self) -> int | None:
        """Elements from one pixel to the next, if convolutions can use the view: [N, C, H, W] stored as
        NHWC, perhaps as a channel slice of a wider tensor."""
        (n, c, h, w), (image, channel, row, column) = self.shape, self.strides
        pitch = column if w > 1 else row if h > 1 else image if n > 1 else c
        spaced = (
            (c == 1 or channel == 1) and (h == 1 or row == w * pitch) and (n == 1 or image == h * w * pitch)
        )
        aligned = self.offset % VECTOR == 0 and (pitch == c or (pitch > c and pitch % VECTOR == 0))
        return pitch if spaced and aligned and self.buffer.dtype is None else None

    def viewed(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "Tensor":
        strides = [0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True)]
        return Tensor(self.buffer, tuple(shape), tuple(strides), self.offset + skip, self.dtype)

    def transposed(self, axes: Sequence[int]) -> "Tensor":
        return self.viewed([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def sliced(self, axis: int, taken: range) -> "Tensor":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(taken), strides[axis] * taken.step
        return self.viewed(shape, strides, taken.start * self.strides[axis])

    def expanded(self, shape: Dims) -> "Tensor":
        """The view broadcast to a shape."""
        if shape == self.shape:
            return self
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return Tensor(self.buffer, shape, strides, self.offset, self.dtype)

    def reshaped(self, shape: Dims) -> "Tensor | None":
        """The view in another shape, or None if that needs a copy."""
        flat = Buffer(self.size)
        return Tensor.dense(flat, shape, self.dtype).moved(Tensor.dense(flat, self.shape, self.dtype), self)

    def moved(self, old: "Tensor", new: "Tensor") -> "Tensor | None":
        """The same view, if the elements of `old` were those of `new`. None where strides cannot say that.

        `old` is the whole of this view's buffer, and `new` has its shape.
        """
        if self == old:
            return new
        axes: list[list[int]] = []  # old stride, length and new stride, the fastest first
        for stride, length, target in sorted(zip(old.strides, old.shape, new.strides, strict=True)):
            if length > 1 and axes and axes[-1][1] * axes[-1][2] == target:
                axes[-1][1] *= length
            elif length > 1:
                axes.append([stride, length, target])
        lowest = [self.offset // stride % length for stride, length, _ in axes]
        offset = new.offset + sum(index * axis[2] for index, axis in zip(lowest, axes, strict=True))
        highest, strides = lowest.copy(), []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if not stride:
                strides.append(0)
                continue
            along = sum(axis[0] <= abs(stride) for axis in axes) - 1
            step, rest = divmod(stride, axes[along][0])
            (highest if step > 0 else lowest)[along] += step * (length - 1)
            if rest or lowest[along] < 0 or highest[along] >= axes[along][1]:
                return None
            strides.append(step * axes[along][2])
        return Tensor(new.buffer, self.shape, tuple(strides), offset, new.dtype)


@lru_cache(1024)
def _dense_strides(shape: Dims, order: Dims) -> Dims:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        if shape[axis] != 1:
            strides[axis] = stride
            stride *= shape[axis]
    return tuple(strides)


@lru_cache(1024)
def _order(strides: Dims) -> Dims:
    order = sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda a: -abs(strides[a]))
    for axis in reversed(range(1, len(strides))):
        if strides[axis]:
            continue
        if axis + 1 in order:
            order.insert(order.index(axis + 1), axis)
        else:
            order.insert(order.index(axis - 1) + 1 if axis - 1 in order else len(order), axis)
    return (0, *order) if strides and not strides[0] else tuple(order)


def without_repeats(values: Array, periods: bool) -> Array:
    """An array cut to a length of 1 along each axis on which its bits do not vary. With `periods`, its first
    axis is cut to one period."""
    bits = values[(*(slice(None if stride else 1) for stride in values.strides), ...)].view(
        f"u{values.itemsize}"
    )
    for axis, length in enumerate(bits.shape):
        lengths = range(1, length // 2 + 1) if periods and not axis else range(1, min(2, length))
        rows = np.moveaxis(bits, axis, 0)
        for period in (n for n in lengths if length % n == 0):
            # Most constants differ in their first elements, which are quick to compare.
            if (
                np.array_equal(rows[:1].flat[:64], rows[period:].flat[:64])
                and (rows[period:] == rows[:-period]).all()
            ):
                bits = np.moveaxis(rows[:period], 0, axis)
                break
    return values if bits.shape == values.shape else bits.view(values.dtype).copy()
