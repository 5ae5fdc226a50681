"""Resizing decoded images into rows of a model's input."""

import triton.language as tl

from gpu.kernels.jit.common import jit


@jit
def _weight(distance: tl.tensor, FILTER: tl.constexpr) -> tl.tensor:
    x = tl.abs(distance)
    if FILTER == "bilinear":
        weight = tl.maximum(1 - x, 0.0)
    elif FILTER == "bicubic":
        outer = tl.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
    else:
        angle = tl.maximum(x, 1e-4) * 3.141592653589793
        weight = tl.where(x < 3, 3 * tl.sin(angle) * tl.sin(angle / 3) / (angle * angle), 0.0)
    return weight


@jit
def _axis(
    fields: tl.tensor, at: tl.tensor, REACH: tl.constexpr, ANTIALIAS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each position's first source pixel and that pixel's distance, in a filter that is `step` to a pixel.
    A position in the padding reads what the window's nearest does."""
    length, stride = tl.load(fields).to(tl.int32), tl.load(fields + 1).to(tl.int32)
    scale, within = tl.load(fields + 3), at - tl.load(fields + 4).to(tl.int32)
    nearest = tl.minimum(tl.maximum(within, 0), tl.load(fields + 5).to(tl.int32) - 1)
    centre = tl.load(fields + 2) + (nearest + 0.5) * scale
    spread = tl.maximum(scale if ANTIALIAS else 0 * scale, 1.0)
    first = tl.maximum((centre - REACH * spread + 0.5).to(tl.int32), 0)
    taps = (2 * REACH * spread).to(tl.int32) + 1
    distance = ((first + 0.5 - centre) / spread).to(tl.float32)
    return length, stride, first, taps, distance, (1 / spread).to(tl.float32), nearest == within


@jit
def _level(total: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(total / weights + 0.5), 0.0), 255.0)


@jit
def resample(
    pixels: tl.tensor, table: tl.tensor, y: tl.tensor, height: tl.tensor, width: tl.tensor,
    FILTER: tl.constexpr, REACH: tl.constexpr, ANTIALIAS: tl.constexpr, CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, REVERSED: tl.constexpr, FIELDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates, crops, resizes, normalises and pads interleaved RGB, as `table` says for each image.

    With antialiasing, as in Pillow, each row is resized and rounded to 8 bits before the columns are. With
    none, as in OpenCV, only the result is rounded.
    """
    fields = table + tl.program_id(1) * FIELDS
    at = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), height * width - 1)
    rows, row_stride, top, row_taps, row_distance, row_step, in_rows = _axis(
        fields + 2, at // width, REACH, ANTIALIAS
    )
    columns, stride, left, taps, distance, step, in_columns = _axis(fields + 8, at % width, REACH, ANTIALIAS)
    corner = pixels + tl.load(fields).to(tl.int32) + top * row_stride + left * stride
    zeros = tl.full((BLOCK,), 0.0, tl.float32)
    red, green, blue, total = zeros, zeros, zeros, zeros
    for i in range(row_taps):
        r, g, b, across = zeros, zeros, zeros, zeros
        for j in range(taps):
            weight = tl.where(left + j < columns, _weight(distance + j * step, FILTER), 0.0)
            pixel, inside = corner + i * row_stride + j * stride, (top + i < rows) & (left + j < columns)
            first = tl.load(pixel, inside, 0).to(tl.int32)
            second = tl.load(pixel + 1, inside, 0).to(tl.int32)
            third = tl.load(pixel + 2, inside, 0).to(tl.int32)
            if CHANNELS == 1:
                first = (19595 * first + 38470 * second + 7471 * third + 32768) >> 16
            r, g, b, across = r + weight * first, g + weight * second, b + weight * third, across + weight
        weight = tl.where(top + i < rows, _weight(row_distance + i * row_step, FILTER), 0.0)
        red += weight * (_level(r, across) if ANTIALIAS else r / across)
        green += weight * (_level(g, across) if ANTIALIAS else g / across)
        blue += weight * (_level(b, across) if ANTIALIAS else b / across)
        total += weight
    colours = (blue, green, red) if REVERSED else (red, green, blue)
    target = y + tl.load(fields + 1).to(tl.int64) * CHANNELS * height * width
    for channel in tl.static_range(CHANNELS):
        factor, shift = tl.load(fields + 14 + channel), tl.load(fields + 17 + channel)
        value = _level(colours[channel], total) * factor.to(tl.float32) + shift.to(tl.float32)
        value = tl.where(in_rows & in_columns, value, tl.load(fields + 20 + channel).to(tl.float32))
        place = at * CHANNELS + channel if CHANNELS_LAST else channel * height * width + at
        tl.store(target + place, value.to(y.dtype.element_ty))
