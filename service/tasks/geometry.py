"""Where an image lies in a model's input: its resized size, and the crop or the padding around it."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from gpu.graph.onnx_file import DYNAMIC
from gpu.graph.tensors import Array
from service.config.image import DEFAULT_LIMITS, ImageLimits, ImageSettings
from service.protocol.errors import over_limit

Box = tuple[float, float, float, float]
HeightAndWidth = tuple[int, int]
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "down": math.floor, "up": math.ceil, "even": round, "half_up": lambda x: math.floor(x + 0.5),
}  # fmt: skip
# Copying the settings takes as long as the rest of a layout.
_at_size = lru_cache(maxsize=1024)(ImageSettings.at_size)


class Axis(NamedTuple):
    """One axis of an upright image of `length` pixels. It is `resized`, and starts at `offset` in an input of
    `size` pixels: before the input's start if it is cropped, and after if it is padded."""

    length: int
    resized: int
    offset: int
    size: int

    @property
    def window(self) -> slice:
        """The input's pixels that show the image."""
        return slice(max(0, self.offset), min(self.size, self.offset + self.resized))

    def to_image(self, position: Array) -> Array:
        """Positions in the input, as positions in the image. Those outside it move to its edge."""
        moved: Array = (position - self.offset) * (self.length / self.resized)
        return moved.clip(0, self.length)

    def seen(self) -> tuple[float, float]:
        """Where the part of the image that the input shows starts and ends."""
        start, stop = self.window.start - self.offset, self.window.stop - self.offset
        return start * self.length / self.resized, stop * self.length / self.resized


class Geometry(NamedTuple):
    """How an image maps to a model's input, along both axes."""

    y: Axis
    x: Axis

    @property
    def size(self) -> HeightAndWidth:
        """The input's height and width."""
        return self.y.size, self.x.size

    @property
    def box(self) -> Box:
        """The left, top, right and bottom of the part of the image that the input shows."""
        (top, bottom), (left, right) = self.y.seen(), self.x.seen()
        return left, top, right, bottom

    @property
    def window(self) -> tuple[int, int, int, int]:
        """The left, top, width and height of that part in the input. The rest is padding."""
        rows, columns = self.y.window, self.x.window
        return columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start


def fit(
    image_size: tuple[int, int],
    model_size: HeightAndWidth,
    settings: ImageSettings,
    limits: ImageLimits = DEFAULT_LIMITS,
) -> Geometry:
    """Lays out an image of this upright width and height, for a model whose height and width may be DYNAMIC.

    Raises a 413 if the input's size follows the image's, and is over the limits.
    """
    image, follows_image = image_size[::-1], DYNAMIC in model_size and not settings.size
    if settings.resize == "line":
        resized, size = _line(image, model_size, settings)
    else:
        if model_size != (DYNAMIC, DYNAMIC):
            settings = _at_size(settings, _completed(model_size, image, settings))
        resized = _resized(image, settings)
        size = settings.size or (_padded(resized[0], settings), _padded(resized[1], settings))
    if follows_image:
        _check_size(size, limits)
    return Geometry(*(_axis(*lengths, settings) for lengths in zip(image, resized, size, strict=True)))


def _completed(model_size: HeightAndWidth, image: HeightAndWidth, settings: ImageSettings) -> HeightAndWidth:
    """The model's size. A dynamic side is the configured one, or else keeps the image's aspect."""
    height, width = model_size
    if height == DYNAMIC:
        height = settings.size[0] if settings.size else max(1, round(image[0] * (width / image[1])))
    if width == DYNAMIC:
        width = settings.size[1] if settings.size else max(1, round(image[1] * (height / image[0])))
    return height, width


def _resized(image: HeightAndWidth, settings: ImageSettings) -> HeightAndWidth:
    """The whole image's resized size. Only the part that is kept is ever computed, so it may be huge."""
    height, width = settings.resize_to or (
        math.floor(side / settings.crop_fraction + 1e-6) for side in settings.size or image
    )
    to_whole, scales = _ROUNDINGS[settings.resize_rounding], (height / image[0], width / image[1])
    sides: tuple[float, ...]
    match settings.resize_mode:
        case "cover":
            sides = (
                max(height, to_whole(width * image[0] / image[1])),
                max(width, to_whole(height * image[1] / image[0])),
            )
        case "contain":
            sides = tuple(to_whole(side * min(scales)) for side in image)
        case "closest":
            sides = tuple(side * min(scales, key=lambda scale: abs(1 - scale)) for side in image)
        case "none":
            sides = image
        case _:
            sides = height, width
    if (longest := settings.longest_edge) and max(image) / min(image) * min(sides) > longest:
        sides = _capped(image, longest)
    multiple, to_multiple = settings.multiple, _ROUNDINGS[settings.multiple_rounding]
    height, width = (max(1, to_multiple(side / multiple)) * multiple for side in sides)
    return height, width


def _capped(image: HeightAndWidth, longest: int) -> HeightAndWidth:
    """The size whose longer side is `longest`. As in transformers, rounding may leave that side one short."""
    short = longest * min(image) / max(image)
    if round(short) == min(image):
        return image
    long = int(short * max(image) / min(image))
    return (long, round(short)) if image[1] < image[0] else (round(short), long)


def _line(
    image: HeightAndWidth, model_size: HeightAndWidth, settings: ImageSettings
) -> tuple[HeightAndWidth, HeightAndWidth]:
    """A line of text's resized size and its input's, as in PaddleOCR. The width follows the image's aspect.
    It is padded up to that of `resize_to`, and squeezed into one that is fixed."""
    height, min_width = settings.size or settings.resize_to or (image[0], 1)
    height = height if model_size[0] == DYNAMIC else model_size[0]
    natural = height * (image[1] / image[0])
    width = min_width if settings.size else max(min_width, int(natural))
    width = width if model_size[1] == DYNAMIC else model_size[1]
    return (height, min(math.ceil(natural), width)), (height, width)


def _padded(length: int, settings: ImageSettings) -> int:
    return math.ceil((length + settings.min_padding) / settings.pad_multiple) * settings.pad_multiple


def _axis(length: int, resized: int, size: int, settings: ImageSettings) -> Axis:
    if (margin := resized - size) > 0:
        return Axis(length, resized, -_ROUNDINGS[settings.crop_rounding](margin / 2), size)
    return Axis(length, resized, -margin // 2 if settings.pad_position == "center" else 0, size)


def _check_size(size: HeightAndWidth, limits: ImageLimits) -> None:
    what = f"the model would get {size[1]}×{size[0]}"
    if max(size) > limits.side:
        raise over_limit(
            what, f"{limits.side:,} pixels a side", "--max-image-side", "send a less narrow image"
        )
    if math.prod(size) > limits.resized_pixels:
        raise over_limit(
            what, f"{limits.resized_pixels:,} pixels", "--max-resized-pixels", "send a smaller image"
        )
