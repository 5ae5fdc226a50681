"""Reads a model's image settings from what its library publishes with it."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpu.errors import UserError
from service.config.image import ImageSettings
from service.config.text_files import read_json_object
from service.models.image_processors import IMAGENET, UnsupportedImageError
from service.models.metadata import EmbeddedMetadata
from service.models.preprocessor_config import transformers_settings
from service.models.ultralytics import yolo_settings

log = logging.getLogger(__name__)

_PADDLE_OCR = {
    "resize": "line", "resize_to": (48, 320), "antialias": False, "pad_position": "end",
    "channel_order": "bgr", "mean": 0.5, "std": 0.5,
}  # fmt: skip
# A key in the config file displaces the published keys that would contradict it.
_DISPLACES = {
    "keep_aspect": ("resize", "longest_edge"),
    "resize": ("keep_aspect", "longest_edge"),
    "crop_fraction": ("resize_to",),
    "resize_to": ("crop_fraction",),
    "resample": ("antialias",),
}


def read_image_settings(
    model: Path, folders: Sequence[Path], metadata: EmbeddedMetadata, own: ImageSettings
) -> ImageSettings | str:
    """Reads the first published settings that there are. Keys that `own` sets, from the config file, win over
    them. Where they ask for what convserve cannot do, it returns the reason, unless `own` can stand in."""
    path, given = model, own.model_dump(exclude_unset=True)
    try:
        for path in (
            folder / name for name in ("preprocessor_config.json", "config.json") for folder in folders
        ):
            config = read_json_object(path)
            # transformers' wrapper of a timm model calls it data_config.
            if timm := config.get("pretrained_cfg") or config.get("data_config"):
                return _merged(_timm_settings(timm), given)
            if (
                config
                and path.name != "config.json"
                and "TimmWrapper" not in str(config.get("image_processor_type"))
            ):
                return _merged(transformers_settings(config, path), given)
        path = model
        return _merged(_embedded_settings(metadata), given)
    except UnsupportedImageError as error:
        if not given:
            return f"{path.name}: {error}"
        log.warning("%s: %s, so the config file's image settings alone are used.", path, error)
        return own
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = _first_problem(error) if isinstance(error, ValidationError) else repr(error)
        raise UserError(f"the image settings in {path} cannot be used: {cause}") from error


def _merged(published: Mapping[str, Any], given: Mapping[str, Any]) -> ImageSettings:
    settings = ImageSettings.model_validate(published)
    if given.get("size") and "resize_to" not in given:
        settings = settings.at_size(given["size"])
    displaced = {key for name in given for key in _DISPLACES.get(name, ())}
    return ImageSettings.model_validate(settings.model_dump(exclude=displaced) | dict(given))


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])


def _embedded_settings(metadata: EmbeddedMetadata) -> Mapping[str, Any]:
    if metadata.problem:
        raise UnsupportedImageError(metadata.problem)
    return yolo_settings(metadata.yolo) if metadata.yolo else _PADDLE_OCR if metadata.alphabet else {}


def _timm_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of timm's transform for inference, with its defaults."""
    size, fraction = (config.get("input_size") or (3, 224, 224))[1:], config.get("crop_pct") or 0.875
    found: dict[str, Any] = {
        "size": size,
        "resample": config.get("interpolation") or "bicubic",
        "mean": config.get("mean") or IMAGENET["image_mean"],
        "std": config.get("std") or IMAGENET["image_std"],
        "crop_rounding": "even",
        "pad_value": 0,
    }
    found |= (
        {"crop_fraction": fraction}
        if fraction <= 1
        else {"resize_to": [math.floor(n / fraction) for n in size]}
    )
    match config.get("crop_mode") or "center":
        case "center":
            return found | {"keep_aspect": True, "resize_rounding": "down" if size[0] == size[1] else "even"}
        case "squash":
            return found
        case "border":
            grey = [round(255 * value) for value in found["mean"]]
            return found | {"resize": "contain", "resize_rounding": "even", "pad_value": grey}
        case mode:
            raise UnsupportedImageError(f"the crop_mode {mode!r} is not supported")
