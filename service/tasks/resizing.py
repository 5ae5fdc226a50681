"""Resizes the part of an image that a model sees. A large image goes in strips, so that it is in memory only
once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image

from gpu.graph.tensors import Array
from service.config.image import ImageSettings
from service.tasks.bilinear import Taps
from service.tasks.geometry import Box, Geometry

_STRIP_PIXELS = 1 << 21
# So many rows' sums stay in a core's cache.
_CACHED_ROWS = 32


class UprightImage(Protocol):
    """An image that gives its rows upright and in RGB."""

    @property
    def size(self) -> tuple[int, int]: ...

    def rows(self, top: int, bottom: int) -> Image.Image: ...


@dataclass(frozen=True)
class DecodedImage:
    """An UprightImage that is in memory already."""

    image: Image.Image

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    def rows(self, top: int, bottom: int) -> Image.Image:
        return self.image.crop((0, top, self.image.width, bottom))


def strips(width: int, height: int) -> Iterator[tuple[int, int]]:
    """The first row of each strip, and the row after its last."""
    step = max(1, _STRIP_PIXELS // width)
    return ((top, min(top + step, height)) for top in range(0, height, step))


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def resized_window(image: UprightImage, geometry: Geometry, settings: ImageSettings, mode: str) -> Array:
    """The levels of the input's window, as [height, width, channels]. `mode` is RGB or L."""
    _, _, width, height = geometry.window
    if settings.antialias:
        resample = Image.Resampling[settings.resample.upper()]
        pixels = np.asarray(filtered(image, (width, height), resample, geometry.box, mode))
    else:
        pixels = _interpolated(image, (width, height), geometry.box, mode)
    return pixels.reshape(height, width, -1)


def filtered(
    image: UprightImage, size: tuple[int, int], resample: Image.Resampling, box: Box, mode: str
) -> Image.Image:
    """Resizes with Pillow. It resizes rows and then columns, so strips give what the whole would."""
    (width, height), (left, top, right, bottom) = image.size, box
    if width * height <= _STRIP_PIXELS:
        return in_mode(image.rows(0, height), mode).resize(size, resample, box)
    if size[0] > width:
        size_between, box_before, box_after = (width, height), (0.0, float(width)), box
    else:
        size_between, box_before, box_after = (size[0], height), (left, right), (0, top, size[0], bottom)
    between = Image.new(mode, size_between)
    for start, end in strips(width, height):
        strip, part = in_mode(image.rows(start, end), mode), (box_before[0], 0, box_before[1], end - start)
        between.paste(strip.resize((between.width, end - start), resample, part), (0, start))
    return between.resize(size, resample, box_after)


def _interpolated(image: UprightImage, size: tuple[int, int], box: Box, mode: str) -> Array:
    """Resizes with no antialiasing, which reads only the four pixels around each new one. The arithmetic is
    OpenCV's for 8 bits: weights in 2048ths, and sums that are cut short before they are rounded."""
    (width, height), (left, top, right, bottom), channels = image.size, box, len(mode)
    down = Taps.between(top, bottom, size[1], 0, height - 1)
    across = Taps.between(left, right, size[0], 0, width - 1)
    # With the channels as part of the rows, NumPy's inner loops are long.
    first, second = ((taps[:, None] * channels + np.arange(channels)).ravel() for taps in across[:2])
    shares = _in_2048ths(across.weight).repeat(channels)

    def widened(rows: Array) -> Array:
        sums: Array = rows.take(first, 1) * (2048 - shares) + rows.take(second, 1) * shares
        return sums >> 4

    pixels = np.empty((size[1], size[0] * channels), np.uint8)
    for start, end in strips(max(width, size[0] * size[1] // height), height):
        strip = np.asarray(in_mode(image.rows(start, min(end + 1, height)), mode)).reshape(
            -1, width * channels
        )
        begin, stop = np.searchsorted(down.first, [start, end])
        for row in range(begin, stop, _CACHED_ROWS):
            taps = down.part(rows := slice(row, min(row + _CACHED_ROWS, stop)))
            above, below = (widened(strip[indices - start]) for indices in taps[:2])
            share = _in_2048ths(taps.weight)[:, None]
            pixels[rows] = ((above * (2048 - share) >> 16) + (below * share >> 16) + 2) >> 2
    return pixels


def _in_2048ths(weights: Array) -> Array:
    whole: Array = np.rint(weights * 2048).astype(np.int32)
    return whole
