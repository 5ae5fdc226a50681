"""A model's image settings: how an image becomes its input; and the server's limits on images."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]


def _pair(value: object) -> object:
    return (value, value) if isinstance(value, int) else value


def _channels(value: object) -> object:
    return (value,) if isinstance(value, int | float) else value


@dataclass(frozen=True)
class ImageLimits:
    """The largest image that is decoded, and the largest input that is made of one."""

    pixels: int = 120_000_000
    resized_pixels: int = 4096 * 4096  # 192 MiB as float32
    side: int = 65_535  # the most that a JPEG can have


DEFAULT_LIMITS = ImageLimits()


class ImageSettings(BaseModel):
    """How to preprocess an image for a model.

    Resize to `size / crop_fraction`, crop the middle `size`, then compute `(pixel * scale - mean) / std`.
    `size` is (height, width), and applies only where the model's own is dynamic.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_pair)] | None = None
    keep_aspect: bool = False
    crop_fraction: float = Field(1.0, gt=0, le=1)
    # Where the margin is odd, transformers starts the crop half a pixel early; timm rounds half to even.
    crop_rounding: Literal["down", "even"] = "down"
    resample: Resample = "bilinear"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    scale: PositiveFloat = 1 / 255
    mean: Annotated[tuple[float, ...], BeforeValidator(_channels), Field(min_length=1, max_length=3)] = (0.0,)
    std: Annotated[
        tuple[PositiveFloat, ...], BeforeValidator(_channels), Field(min_length=1, max_length=3)
    ] = (1.0,)
