"""Reads a model's image settings from the files that transformers and timm publish beside it."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from gpu.errors import UserError
from service.config.image import ImageSettings, Resample
from service.config.text_files import read_json_object

_PILLOW_ORDER: tuple[Resample, ...] = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# From this size up, transformers' ConvNeXt processor stretches the image and crops nothing.
_CONVNEXT_STRETCHES_FROM = 384


def read_image_settings(folders: Sequence[Path], own: ImageSettings) -> ImageSettings:
    """Reads the image settings from the first of the folders that has any. Keys that `own` sets, from the
    config file, win over them."""
    found: dict[str, Any] = {}
    try:
        for name, folder in product(("preprocessor_config.json", "config.json"), folders):
            config = read_json_object(path := folder / name)
            if name == "config.json":
                found = _from_timm(config.get("pretrained_cfg") or {})
            elif config:
                found = _from_transformers(config)
            if found:
                break
        return ImageSettings.model_validate(found | own.model_dump(exclude_unset=True))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"the image settings in {path} cannot be used: {' '.join(str(error).split())}"
        ) from error


def _from_timm(config: dict[str, Any]) -> dict[str, Any]:
    if not config:
        return {}
    names = {"crop_pct": "crop_fraction", "interpolation": "resample", "mean": "mean", "std": "std"}
    found = {ours: config[theirs] for theirs, ours in names.items() if theirs in config}
    keep_aspect = config.get("crop_mode") != "squash"
    return found | {"size": config["input_size"][1:], "keep_aspect": keep_aspect, "crop_rounding": "even"}


def _from_transformers(config: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"resample": _PILLOW_ORDER[config.get("resample", 2)]}
    found["scale"] = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    if config.get("do_normalize", True):
        found |= {"mean": config.get("image_mean", 0.0), "std": config.get("image_std", 1.0)}
    if config.get("do_flip_channel_order"):
        found["channel_order"] = "bgr"
    size = config.get("size")
    if not size or not config.get("do_resize", True):
        return found
    resized = _height_and_width(size)
    by_edge = isinstance(size, dict) and "shortest_edge" in size
    if "crop_pct" in config:
        crops = resized[0] < _CONVNEXT_STRETCHES_FROM
        return found | {
            "size": resized,
            "keep_aspect": crops,
            "crop_fraction": config["crop_pct"] if crops else 1.0,
        }
    if config.get("do_center_crop") and "crop_size" in config:
        crop = _height_and_width(config["crop_size"])
        keep_aspect = by_edge or isinstance(size, int)
        return found | {
            "size": crop,
            "keep_aspect": keep_aspect,
            "crop_fraction": min(1.0, crop[0] / resized[0]),
        }
    return found | {"size": resized, "keep_aspect": by_edge}


def _height_and_width(size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if isinstance(size, list):
        return size[0], size[1]
    if "shortest_edge" in size:
        return size["shortest_edge"], size["shortest_edge"]
    return size["height"], size["width"]
