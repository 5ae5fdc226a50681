"""Turns a decoded image into a model's input tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image

from gpu.errors import InputError
from gpu.graph.ir import InputShapes
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from gpu.graph.tensors import Array, Dims
from gpu.kernels.resample import FILTERS, Preprocessing
from service.config.image import ImageSettings
from service.protocol.errors import RequestError
from service.tasks.geometry import Geometry, fit
from service.tasks.resizing import DecodedImage, UprightImage, resized_window


@dataclass(frozen=True)
class ImageInput:
    """A model's image input. A height or width may be DYNAMIC, and a `batch` of 0 means that it has no such
    axis. The `companions` are the model's other inputs, which describe the image."""

    name: str
    dtype: str
    batch: int
    channels: int
    size: tuple[int, int]
    channels_last: bool
    companions: tuple[TensorSpec, ...] = ()


def _pixel_mask(spec: TensorSpec, geometry: Geometry) -> Array:
    """DETR's mask, which is 0 in the padding. Some exports fix its size, and resize it themselves."""
    height, width = (spec.dims or (DYNAMIC,) * 3)[-2:]
    inside = []
    for axis, own in zip(geometry, (height, width), strict=True):
        count = axis.size if own == DYNAMIC else own
        at = np.arange(count) * axis.size // count
        inside.append((axis.window.start <= at) & (at < axis.window.stop))
    return np.outer(inside[0], inside[1])


def _target_size(spec: TensorSpec, geometry: Geometry) -> Array:
    """The width and height by which RT-DETR's own export scales its boxes. With the input's, they are in the
    input's pixels like any other detector's."""
    return np.array(geometry.size[::-1])


# By name: an input's rank, and what makes one row of it.
_COMPANIONS: dict[str, tuple[int, Callable[[TensorSpec, Geometry], Array]]] = {
    "pixel_mask": (3, _pixel_mask),
    "orig_target_sizes": (2, _target_size),
}


def takes_images(signature: Signature) -> bool:
    try:
        image_input(signature)
    except InputError:
        return False
    return True


@lru_cache(maxsize=1024)
def image_input(signature: Signature) -> ImageInput:
    """Reads a model's input as an NCHW, NHWC or CHW image. Raises InputError if it is none of them."""
    others = tuple(
        x for x in signature.inputs if x.name in _COMPANIONS and _COMPANIONS[x.name][0] == len(x.dims or ())
    )
    specs = [x for x in signature.inputs if x not in others]
    if len(specs) == 1 and ((spec := specs[0]).dtype == "uint8" or spec.dtype.startswith("float")):
        match spec.dims:
            case (n, a, b, c) if a in (1, 3) or (a == DYNAMIC and c not in (1, 3)):
                return ImageInput(spec.name, spec.dtype, max(1, n), 1 if a == 1 else 3, (b, c), False, others)
            case (n, a, b, c) if c in (1, 3):
                return ImageInput(spec.name, spec.dtype, max(1, n), c, (a, b), True, others)
            case (3, height, width) if not others:
                return ImageInput(spec.name, spec.dtype, 0, 3, (height, width), False)
    raise InputError(
        "this model does not take one image, [N, C, H, W] or [N, H, W, C]; send tensors to /infer"
    )


def gpu_preprocessing(signature: Signature, settings: ImageSettings) -> Preprocessing | None:
    """Describes `prepared`'s work for the GPU, or returns None if the GPU cannot do it."""
    if not takes_images(signature) or settings.resample not in FILTERS or settings.pad_mode != "constant":
        return None
    if (target := image_input(signature)).batch != 1 or not _channels_match(settings, target):
        return None
    mean, std = (np.resize(values, target.channels) for values in (settings.mean, settings.std))
    factors, shifts = (
        ([1], [0]) if target.dtype == "uint8" else ((settings.scale / std).tolist(), (-mean / std).tolist())
    )
    return Preprocessing(
        target.dtype,
        target.channels,
        target.channels_last,
        settings.channel_order == "bgr",
        settings.resample,
        tuple(factors),
        tuple(shifts),
        settings.antialias,
        tuple(_padding(target, settings).ravel().tolist()),
    )


def tensor_shape(target: ImageInput, size: tuple[int, int]) -> Dims:
    """The shape of the image's tensor when the settings have this size."""
    height, width = (given if own == DYNAMIC else own for given, own in zip(size, target.size, strict=True))
    row = (height, width, target.channels) if target.channels_last else (target.channels, height, width)
    return (target.batch, *row) if target.batch else row


def input_shapes(signature: Signature, size: tuple[int, int]) -> InputShapes:
    """The shapes of all of a model's inputs when the settings have this size."""
    target = image_input(signature)
    others = companions(target, fit(size, target.size, ImageSettings(size=size)))
    return tuple(
        others[x.name].shape if x.name in others else tensor_shape(target, size) for x in signature.inputs
    )


def to_inputs(image: Image.Image, target: ImageInput, settings: ImageSettings) -> dict[str, Array]:
    """All of a model's inputs for an upright RGB image."""
    geometry = fit(image.size, target.size, settings)
    return {
        target.name: prepared(DecodedImage(image), geometry, target, settings),
        **companions(target, geometry),
    }


def to_tensor(image: Image.Image, target: ImageInput, settings: ImageSettings) -> Array:
    """The model's image input for an upright RGB image."""
    return to_inputs(image, target, settings)[target.name]


def companions(target: ImageInput, geometry: Geometry) -> dict[str, Array]:
    """The inputs that go with an image."""
    rows = {spec: _COMPANIONS[spec.name][1](spec, geometry) for spec in target.companions}
    return {spec.name: _in_every_row(row, target.batch, spec.dtype) for spec, row in rows.items()}


def prepared(image: UprightImage, geometry: Geometry, target: ImageInput, settings: ImageSettings) -> Array:
    """Resizes, crops, normalises and pads an image. A model with a fixed batch gets it in every row."""
    if not _channels_match(settings, target):
        message = f"the model's image mean, std and pad_value must have 1 or {target.channels} values"
        raise RequestError(500, message, "failed")
    pixels = resized_window(image, geometry, settings, "L" if target.channels == 1 else "RGB")
    planes = _normalised(pixels.transpose(2, 0, 1), target, settings)
    if planes.shape[1:] != geometry.size:
        planes = _padded(planes, geometry, target, settings)
    return _in_every_row(
        planes.transpose(1, 2, 0) if target.channels_last else planes, target.batch, target.dtype
    )


def _normalised(planes: Array, target: ImageInput, settings: ImageSettings) -> Array:
    """The values of these levels of red, green and blue, in the model's order of channels."""
    planes = planes[::-1] if settings.channel_order == "bgr" else planes
    if target.dtype == "uint8":
        return planes
    mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (settings.mean, settings.std))
    values: Array = np.ascontiguousarray(planes) * np.float32(settings.scale)
    values -= mean
    values /= std
    return values


def _padding(target: ImageInput, settings: ImageSettings) -> Array:
    """The padding's value in each of the model's channels."""
    if settings.pad_value is None:
        return np.zeros((target.channels, 1, 1), np.float32)
    return _normalised(
        np.resize(np.array(settings.pad_value, np.float32), (target.channels, 1, 1)), target, settings
    )


def _padded(planes: Array, geometry: Geometry, target: ImageInput, settings: ImageSettings) -> Array:
    if settings.pad_mode == "symmetric":
        margins = [(axis.window.start, axis.size - axis.window.stop) for axis in geometry]
        return np.pad(planes, [(0, 0), *margins], "symmetric")
    whole = np.full((len(planes), *geometry.size), _padding(target, settings), planes.dtype)
    whole[:, geometry.y.window, geometry.x.window] = planes
    return whole


def _in_every_row(row: Array, batch: int, dtype: str) -> Array:
    return np.ascontiguousarray(np.broadcast_to(row, (batch, *row.shape)) if batch else row, dtype)


def _channels_match(settings: ImageSettings, target: ImageInput) -> bool:
    normalising = () if target.dtype == "uint8" else (settings.mean, settings.std)
    return {*map(len, normalising), len(settings.pad_value or (0,))} <= {1, target.channels}
