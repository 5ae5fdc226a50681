"""A model's image settings: how an image becomes its input; and the server's limits on images."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, model_validator

Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Resize = Literal["stretch", "cover", "contain", "closest", "line", "none"]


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


Length = Annotated[int, Field(ge=1, le=DEFAULT_LIMITS.side)]
HeightAndWidth = Annotated[tuple[Length, Length], BeforeValidator(_pair)]
PerChannel = Annotated[tuple[float, ...], BeforeValidator(_channels), Field(min_length=1, max_length=3)]


class ImageSettings(BaseModel):
    """How to preprocess an image for a model.

    Resize to `resize_to`, or else to `size / crop_fraction`. Crop or pad to `size`, or else pad to a
    multiple. Then compute `(pixel * scale - mean) / std`. A model's fixed size takes the place of `size`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: HeightAndWidth | None = None
    keep_aspect: bool = False
    crop_fraction: float = Field(1.0, gt=0, le=1)
    # Where the margin is odd, transformers starts the crop half a pixel early; timm rounds half to even.
    crop_rounding: Literal["down", "even"] = "down"
    resize: Resize | None = None
    resize_to: HeightAndWidth | None = None
    longest_edge: Length | None = None
    resize_rounding: Literal["down", "even", "half_up"] = "down"
    multiple: Length = 1
    multiple_rounding: Literal["down", "even", "up"] = "down"
    resample: Resample = "bilinear"
    antialias: bool = True
    pad_position: Literal["center", "end"] = "center"
    pad_multiple: Length = 1
    min_padding: int = Field(0, ge=0, le=DEFAULT_LIMITS.side)
    pad_mode: Literal["constant", "symmetric"] = "constant"
    pad_value: PerChannel | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"
    scale: PositiveFloat = 1 / 255
    mean: PerChannel = (0.0,)
    std: Annotated[
        tuple[PositiveFloat, ...], BeforeValidator(_channels), Field(min_length=1, max_length=3)
    ] = (1.0,)
    output_range: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.keep_aspect and self.resize not in (None, "cover"):
            raise ValueError('keep_aspect means resize = "cover"; give one of the two')
        if self.resize_to and self.crop_fraction != 1:
            raise ValueError("crop_fraction and resize_to both give the resized size; give one of the two")
        if not self.antialias and self.resample != "bilinear":
            raise ValueError('antialias = false needs resample = "bilinear"')
        if self.output_range and self.output_range[0] >= self.output_range[1]:
            raise ValueError("output_range is the value of black, and then the higher one of white")
        return self

    @property
    def resize_mode(self) -> Resize:
        return self.resize or ("cover" if self.keep_aspect else "stretch")

    def at_size(self, size: tuple[int, int]) -> "ImageSettings":
        """These settings for an input of a size that they did not choose. Those that let the image's aspect
        choose the size then stretch, since a crop would hide part of the image from a detector."""
        if size == self.size:
            return self
        changes: dict[str, Any] = {"size": size, "resize_to": None, "longest_edge": None, "multiple": 1}
        if self.longest_edge or self.resize in ("closest", "none"):
            changes |= {"resize": "stretch", "keep_aspect": False}
        return self.model_copy(update=changes)
