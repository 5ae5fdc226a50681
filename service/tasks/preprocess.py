"""Turns a decoded image into a model's input tensor."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from gpu.errors import InputError
from gpu.graph.onnx_file import DYNAMIC, Signature
from gpu.graph.tensors import Array
from gpu.kernels.resample import FILTERS, Preprocessing
from service.config.image import DEFAULT_LIMITS, ImageLimits, ImageSettings
from service.protocol.errors import RequestError, over_limit

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class ImageInput:
    """A model's one input, seen as an image. A height or width may be DYNAMIC."""

    name: str
    dtype: str
    batch: int
    channels: int
    size: tuple[int, int]
    channels_last: bool


def takes_images(signature: Signature) -> bool:
    try:
        image_input(signature)
    except InputError:
        return False
    return True


def image_input(signature: Signature) -> ImageInput:
    """Reads a model's input as an NCHW or NHWC image. Raises InputError if it is neither."""
    spec = signature.inputs[0] if len(signature.inputs) == 1 else None
    if (
        spec
        and spec.dims
        and len(spec.dims) == 4
        and (spec.dtype == "uint8" or spec.dtype.startswith("float"))
    ):
        n, a, b, c = spec.dims
        if a in (1, 3) or (a == DYNAMIC and c not in (1, 3)):
            return ImageInput(
                spec.name, spec.dtype, max(1, n), 1 if a == 1 else 3, (b, c), channels_last=False
            )
        if c in (1, 3):
            return ImageInput(spec.name, spec.dtype, max(1, n), c, (a, b), channels_last=True)
    raise InputError(
        "this model does not take one image, [N, C, H, W] or [N, H, W, C]; send tensors to /infer"
    )


def gpu_preprocessing(signature: Signature, settings: ImageSettings) -> Preprocessing | None:
    """Describes `to_tensor`'s work for the GPU, or returns None if the GPU cannot do it."""
    if not takes_images(signature) or settings.resample not in FILTERS:
        return None
    if (target := image_input(signature)).batch > 1 or not _channels_match(settings, target):
        return None
    mean, std = (np.resize(values, target.channels) for values in (settings.mean, settings.std))
    factors, shifts = (
        ([1], [0]) if target.dtype == "uint8" else ((settings.scale / std).tolist(), (-mean / std).tolist())
    )
    bgr = settings.channel_order == "bgr"
    return Preprocessing(
        target.dtype,
        target.channels,
        target.channels_last,
        bgr,
        settings.resample,
        tuple(factors),
        tuple(shifts),
    )


def tensor_shape(target: ImageInput, size: tuple[int, int]) -> tuple[int, ...]:
    """The shape that `to_tensor` gives when the settings have this size."""
    height, width = (given if own == DYNAMIC else own for given, own in zip(size, target.size, strict=True))
    row = (height, width, target.channels) if target.channels_last else (target.channels, height, width)
    return target.batch, *row


def to_tensor(image: Image.Image, target: ImageInput, settings: ImageSettings) -> Array:
    """Resizes, crops and normalises an image. A model with a fixed batch gets it in every row."""
    (height, width), box = crop_box(image.size, target, settings)
    image = image.convert("L") if target.channels == 1 else image
    resized = image.resize((width, height), Image.Resampling[settings.resample.upper()], box)
    return normalised(resized, target, settings)


def normalised(resized: Image.Image, target: ImageInput, settings: ImageSettings) -> Array:
    """The input tensor for an image that has the model's size and channels."""
    pixels = np.asarray(resized).reshape(resized.height, resized.width, -1)
    pixels = pixels[..., ::-1] if settings.channel_order == "bgr" else pixels
    pixels = pixels if target.channels_last else np.ascontiguousarray(pixels.transpose(2, 0, 1))
    if target.dtype != "uint8":
        if not _channels_match(settings, target):
            raise RequestError(
                500, f"the model's image mean and std must have 1 or {target.channels} values", "failed"
            )
        axes = (-1,) if target.channels_last else (-1, 1, 1)
        mean, std = (np.array(values, np.float32).reshape(axes) for values in (settings.mean, settings.std))
        pixels = pixels * np.float32(settings.scale)
        pixels -= mean
        pixels /= std
    return np.ascontiguousarray(np.broadcast_to(pixels, (target.batch, *pixels.shape)), target.dtype)


def crop_box(
    image_size: tuple[int, int],
    target: ImageInput,
    settings: ImageSettings,
    limits: ImageLimits = DEFAULT_LIMITS,
) -> tuple[tuple[int, int], Box]:
    """Returns the tensor's height and width, and the box of the image that fills it.

    `image_size` is the upright width and height. Resizing and cropping are one step, so that a long, thin
    image never becomes a huge one. Raises a 413 if the tensor's size follows the image's, and is over the
    limits.
    """
    (image_width, image_height), (height, width) = image_size, _size(image_size, target, settings)
    if DYNAMIC in target.size and not settings.size:
        _check_resized(width, height, limits)
    full_height, full_width = (math.floor(side / settings.crop_fraction + 1e-6) for side in (height, width))
    if settings.keep_aspect:
        full_height, full_width = (
            max(full_height, full_width * image_height // image_width),
            max(full_width, full_height * image_width // image_height),
        )
    margins = (full_height - height, full_width - width)
    top, left = (round(margin / 2) if settings.crop_rounding == "even" else margin // 2 for margin in margins)
    xs = [x * image_width / full_width for x in (left, left + width)]
    ys = [y * image_height / full_height for y in (top, top + height)]
    return (height, width), (xs[0], ys[0], xs[1], ys[1])


def _size(image_size: tuple[int, int], target: ImageInput, settings: ImageSettings) -> tuple[int, int]:
    """Picks the tensor's height and width: the model's own, else the configured, else the image's, with its
    aspect kept."""
    (image_width, image_height), (height, width) = image_size, target.size
    if settings.size:
        return (settings.size[0] if height == DYNAMIC else height), (
            settings.size[1] if width == DYNAMIC else width
        )
    scale = height / image_height if height != DYNAMIC else width / image_width if width != DYNAMIC else 1
    height = max(1, round(image_height * scale)) if height == DYNAMIC else height
    width = max(1, round(image_width * scale)) if width == DYNAMIC else width
    return height, width


def _check_resized(width: int, height: int, limits: ImageLimits) -> None:
    what = f"the model would get {width}×{height}"
    if max(width, height) > limits.side:
        raise over_limit(
            what, f"{limits.side:,} pixels a side", "--max-image-side", "send a less narrow image"
        )
    if width * height > limits.resized_pixels:
        raise over_limit(
            what, f"{limits.resized_pixels:,} pixels", "--max-resized-pixels", "send a smaller image"
        )


def _channels_match(settings: ImageSettings, target: ImageInput) -> bool:
    return {len(settings.mean), len(settings.std)} <= {1, target.channels}
