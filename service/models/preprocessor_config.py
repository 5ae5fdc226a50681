"""Translates transformers' preprocessor_config.json into image settings."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from service.models.image_processors import COMMON, UnsupportedImageError, processor_of

log = logging.getLogger(__name__)

Keys = dict[str, Any]
_PILLOW_ORDER = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# From this size up, the ConvNeXt processor stretches the image and crops nothing.
_CONVNEXT_STRETCHES_FROM = 384
_SWITCHES = ("do_", "include_top", "keep_aspect_ratio")
_LEVIT_ENLARGEMENT, _YOLOS_MULTIPLE, _SWIN2SR_MULTIPLE = 256 / 224, 16, 8
# These concern labels for training, or the form of the processor's result, and not the image's values.
_NOT_ABOUT_THE_IMAGE = {
    "image_processor_type", "feature_extractor_type", "processor_class", "auto_map", "do_convert_rgb",
    "format", "do_convert_annotations", "return_segmentation_masks", "pad_and_return_pixel_mask",
    "do_reduce_labels", "reduce_labels", "ignore_index", "num_labels", "mask_size", "mask_pad_size",
    "data_format", "input_data_format", "return_tensors", "device", "disable_grouping",
}  # fmt: skip


def transformers_settings(config: Mapping[str, Any], path: Path) -> Keys:
    """The settings that give what the processor gives. Raises UnsupportedImageError where none do."""
    processor = processor_of(config)
    keys, given = {**COMMON, **processor.defaults}, _without_nulls(config)
    unread = [
        key for key, value in given.items()
        if value and (key not in keys or key in processor.ignores) and key not in _NOT_ABOUT_THE_IMAGE
        and not key.startswith("_") and value != keys.get(key)
    ]  # fmt: skip
    if unread and not config.keys() & {"image_processor_type", "feature_extractor_type"}:
        raise UnsupportedImageError(
            f"it names no image_processor_type, and {', '.join(unread)} is not supported"
        )
    if unread:
        log.info("%s: as in transformers, these keys change nothing: %s.", path, ", ".join(unread))
    keys |= {key: value for key, value in given.items() if key in keys and key not in processor.ignores}
    found = _cropped(_resizing(keys, processor.family), keys) if keys["do_resize"] else _cropped({}, keys)
    found = _in_fractions(_padded(found, keys, processor.family))
    found |= {"resample": _filter(keys["resample"]), **_values(keys), **processor.settings}
    if not found.get("antialias", True) and found["resample"] != "bilinear":
        raise UnsupportedImageError(f"{found['resample']} resizing with no antialiasing is not supported")
    return found


def _without_nulls(config: Mapping[str, Any]) -> Keys:
    """As in transformers, a null turns a step off, and means the bilinear filter whatever the class has."""
    meanings = {"resample": 2} | {key: False for key in config if key.startswith(_SWITCHES)}
    values = {key: meanings.get(key) if value is None else value for key, value in config.items()}
    return {key: value for key, value in values.items() if value is not None}


def _filter(resample: int | str) -> str:
    """A filter's name, from Pillow's number or a name such as `Resampling.BICUBIC` or `nearest-exact`."""
    if isinstance(resample, int):
        return _PILLOW_ORDER[resample]
    return resample.rpartition(".")[2].lower().removesuffix("-exact").removesuffix("_exact")


def _values(keys: Keys) -> Keys:
    """The scale, mean and std that stand for all of the steps that change values."""
    means, stds = (_listed(keys[name]) for name in ("image_mean", "image_std"))
    mean, std = (means, stds) if keys["do_normalize"] else ([0.0], [1.0])
    if keys["do_rescale"] and keys.get("rescale_offset"):
        mean = [value + 1 for value in mean]
    if keys.get("include_top"):
        std = [std[index % len(std)] * again for index, again in enumerate(stds)]
    if is_flipped := keys.get("do_flip_channel_order"):
        mean, std = mean[::-1], std[::-1]
    scale = keys["rescale_factor"] if keys["do_rescale"] else 1.0
    return {"scale": scale, "mean": mean, "std": std, "channel_order": "bgr" if is_flipped else "rgb"}


def _listed(values: Any) -> list[float]:
    return [values] if isinstance(values, int | float) else list(values)


def _resizing(keys: Keys, family: str) -> Keys:
    if family == "GLPN":
        return {"resize": "none", "multiple": keys["size_divisor"]}
    found = _by_size(keys)
    side, is_by_edge = found.get("resize_to", (0,))[0], found.get("resize") == "cover"
    match family:
        case "ConvNext" if side >= _CONVNEXT_STRETCHES_FROM:
            return {"resize": "stretch", "resize_to": (side, side)}
        case "ConvNext":
            return {"size": found["resize_to"], "keep_aspect": True, "crop_fraction": keys["crop_pct"]}
        case "PoolFormer":
            height, width = (int(side / keys["crop_pct"]) for side in found["resize_to"])
            return {"resize": "cover" if height == width else "stretch", "resize_to": (height, width)}
        case "Levit" if is_by_edge:
            return {"resize": "cover", "resize_to": _pair(int(_LEVIT_ENLARGEMENT * side))}
        case "Yolos" if is_by_edge:
            return found | {"multiple": _YOLOS_MULTIPLE}
        case "DPT":
            mode = {"resize": "closest"} if keys["keep_aspect_ratio"] else {}
            return found | mode | {"multiple": keys["ensure_multiple_of"], "multiple_rounding": "even"}
        case "Sapiens2" if keys["do_pad"]:
            return {"resize": "contain", "size": found["resize_to"], "pad_value": 0}
    return found | (
        {"multiple": keys["size_divisor"], "multiple_rounding": "up"} if keys.get("size_divisor") else {}
    )


def _by_size(keys: Keys) -> Keys:
    """What `size` means in each of its forms."""
    size = keys["size"]
    if isinstance(size, int) and not keys["default_to_square"]:
        size = {"shortest_edge": size, "longest_edge": keys.get("max_size")}
    match {key: value for key, value in size.items() if value} if isinstance(size, dict) else size:
        case None:
            return {}
        case {"shortest_edge": side, **rest}:
            return {"resize": "cover", "resize_to": (side, side), "longest_edge": rest.get("longest_edge")}
        case {"longest_edge": side}:
            return {"resize": "contain", "resize_to": (side, side), "resize_rounding": "half_up"}
        case {"max_height": height, "max_width": width}:
            return {"resize": "contain", "resize_to": (height, width)}
        case {"height": _, "width": _} | int() | [_, _]:
            return {"resize": "stretch", "resize_to": _pair(size)}
    raise UnsupportedImageError(f"the size {size!r:.100} is not supported")


def _cropped(found: Keys, keys: Keys) -> Keys:
    """Adds the centre crop, which pads a smaller image with black."""
    if not (keys["do_center_crop"] and keys["crop_size"]):
        return found
    if found.get("size", crop := _pair(keys["crop_size"])) != crop:
        raise UnsupportedImageError("do_center_crop after a crop to another size is not supported")
    return found if "size" in found else {"resize": "none", **found, "size": crop, "pad_value": 0}


def _padded(found: Keys, keys: Keys, family: str) -> Keys:
    """Adds the padding. That to the largest image of a batch is none for one image."""
    if not keys["do_pad"]:
        return found
    if family == "Swin2SR":
        multiple = keys["size_divisor"] or keys["pad_size"] or _SWIN2SR_MULTIPLE
        return {"pad_multiple": multiple, "min_padding": 1, "pad_position": "end", "pad_mode": "symmetric"}
    padding: Keys = {}
    if family == "DPT" and (keys["size_divisor"] or 1) > 1:
        padding = {"pad_multiple": keys["size_divisor"]}
    elif keys["pad_size"] and _pair(keys["pad_size"]) != found.get("size"):
        padding = {"size": _pair(keys["pad_size"]), "pad_position": "end"}
    if padding and "size" in found:
        raise UnsupportedImageError("padding after a crop is not supported")
    return {"resize": "none", **found, **padding} if padding else found


def _in_fractions(found: Keys) -> Keys:
    """Restates a plain resize and crop with `size` and `crop_fraction`. The input's size is then known at
    load, and another size keeps the crop's proportion."""
    resized, mode = found.get("resize_to"), found.get("resize")
    is_plain = not found.get("longest_edge") and found.get("multiple", 1) == found.get("pad_multiple", 1) == 1
    size = found.get("size", resized if mode == "stretch" else None)
    if not (resized and size and is_plain and mode in ("stretch", "cover")):
        return found
    fraction = size[0] / resized[0]
    if fraction > 1 or math.floor(size[1] / fraction + 1e-6) != resized[1]:
        return found
    return {"size": size, "keep_aspect": mode == "cover", "crop_fraction": fraction}


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    return (size["height"], size["width"]) if isinstance(size, dict) else (size[0], size[1])
