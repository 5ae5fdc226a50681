"""Bilinear interpolation with no antialiasing, with the sample positions of OpenCV and PyTorch."""

from typing import NamedTuple

import numpy as np

from gpu.graph.tensors import Array
from service.tasks.geometry import Axis


class Taps(NamedTuple):
    """For each position along an axis: the indices of the two samples around it, and the second's weight."""

    first: Array
    second: Array
    weight: Array

    @classmethod
    def between(cls, start: float, stop: float, count: int, lowest: int, highest: int) -> "Taps":
        """The taps of `count` pixels that span `start` to `stop`, among the samples `lowest` to `highest`."""
        positions = (start + (np.arange(count) + 0.5) * ((stop - start) / count) - 0.5).clip(lowest, highest)
        first = positions.astype(np.intp)
        return cls(first, np.minimum(first + 1, highest), (positions - first).astype(np.float32))

    @classmethod
    def onto_image(cls, axis: Axis, samples: int) -> "Taps":
        """The taps of each of an image's pixels, in a map whose `samples` span the model's input. No tap is
        in the padding, and pixels that were cropped away get the nearest that was not."""
        start, stop = (edge * samples / axis.size for edge in (axis.offset, axis.offset + axis.resized))
        highest = min(samples, int(np.ceil(stop))) - 1
        return cls.between(start, stop, axis.length, max(0, int(start)), highest)

    def part(self, pixels: slice) -> "Taps":
        return Taps(self.first[pixels], self.second[pixels], self.weight[pixels])

    def along(self, values: Array, axis: int) -> Array:
        """Interpolates one axis of an array, in float32."""
        return blend(values.take(self.first, axis), values.take(self.second, axis), self.weight, axis)


def blend(first: Array, second: Array, weight: Array, axis: int) -> Array:
    """Mixes two arrays in float32. `weight` has the second's share for each index along `axis`."""
    mixed: Array = np.subtract(second, first, dtype=np.float32)
    mixed *= weight.reshape(-1, *[1] * (mixed.ndim - 1 - axis % mixed.ndim))
    mixed += first
    return mixed
