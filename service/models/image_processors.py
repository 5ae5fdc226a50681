"""transformers' image processors: each class's defaults, and which keys it reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_BICUBIC = {"resample": 3}
_CROP, _PAD = ("do_center_crop", "crop_size"), ("do_pad", "pad_size")
_NORMALIZE = ("do_normalize", "image_mean", "image_std")
# The keys that a class reads unless it `ignores` them, and their values where it has none of its own.
COMMON: Mapping[str, Any] = {
    "do_resize": True, "size": None, "default_to_square": True, "resample": 2,
    "do_center_crop": False, "crop_size": None, "do_rescale": True, "rescale_factor": 1 / 255,
    "do_normalize": True, "image_mean": 0.0, "image_std": 1.0, "do_pad": False, "pad_size": None,
}  # fmt: skip


class UnsupportedImageError(Exception):
    """A model's published preprocessing has a step that convserve lacks."""


class Processor(NamedTuple):
    """One class. It reads the keys of its `defaults`, and the COMMON ones but for those that it `ignores`.
    `family` names its way of resizing and padding, and `settings` are what no key changes."""

    defaults: Mapping[str, Any]
    ignores: tuple[str, ...] = ()
    family: str = ""
    settings: Mapping[str, Any] = {}


def _square(side: int) -> dict[str, Any]:
    return {"size": {"height": side, "width": side}}


def _shortest(side: int, crop: int | None = None) -> dict[str, Any]:
    cropping = {"do_center_crop": True, "crop_size": crop} if crop else {}
    return {"size": {"shortest_edge": side}, "default_to_square": False, **cropping}


_DETR_SIZE = {"size": {"shortest_edge": 800, "longest_edge": 1333}, "default_to_square": False}
_DETR = Processor(IMAGENET | _DETR_SIZE | {"do_pad": True, "max_size": 1333}, _CROP)
_MASKFORMER = Processor(
    IMAGENET | _DETR_SIZE | {"do_pad": True, "max_size": None, "size_divisor": 32}, (*_CROP, "do_pad")
)
_DPT = (
    _BICUBIC
    | _HALVES
    | _square(384)
    | {"keep_aspect_ratio": False, "ensure_multiple_of": 1, "size_divisor": 1}
)
_MOBILENET = _HALVES | _shortest(256, 224)
_TIPS = Processor(_square(448) | {"do_normalize": False})

PROCESSORS: Mapping[str, Processor] = {
    "Beit": Processor(_BICUBIC | _HALVES | _square(224) | {"crop_size": 224}, _PAD),
    "Bit": Processor(_BICUBIC | _CLIP | _shortest(224, 224)),
    "CHMv2": Processor(
        _DPT | {"image_mean": (0.42, 0.411, 0.296), "image_std": (0.213, 0.156, 0.143), "do_resize": False,
                "do_pad": True, "keep_aspect_ratio": True, "ensure_multiple_of": 16, "size_divisor": 16},
        ("pad_size",), "DPT",
    ),
    "CLIP": Processor(_BICUBIC | _CLIP | _shortest(224, 224)),
    "ConditionalDetr": _DETR,
    "ConvNext": Processor(_BICUBIC | _HALVES | _shortest(384) | {"crop_pct": 0.875}, _PAD, "ConvNext"),
    "DeformableDetr": _DETR,
    "DeiT": Processor(_BICUBIC | _HALVES | _square(256) | {"do_center_crop": True, "crop_size": 224}),
    "DepthPro": Processor(_HALVES | _square(1536), (*_CROP, *_PAD), settings={"antialias": False}),
    "Detr": _DETR,
    "DINOv3ViT": Processor(IMAGENET | _square(224), _PAD),
    "DPT": Processor(_DPT, ("pad_size",), "DPT"),
    "EfficientNet": Processor(
        _BICUBIC | _HALVES | _square(346) | {"crop_size": 289, "rescale_offset": False, "include_top": True},
        _PAD,
    ),
    "GLPN": Processor({"do_normalize": False, "size_divisor": 32}, (*_CROP, *_PAD, "size"), "GLPN"),
    "Levit": Processor(_BICUBIC | IMAGENET | _shortest(224, 224), family="Levit"),
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "MobileNetV1": Processor(_MOBILENET),
    "MobileNetV2": Processor(_MOBILENET, _PAD),
    "MobileViT": Processor(
        _BICUBIC | _shortest(224, 256) | {"do_normalize": False, "do_flip_channel_order": True},
        (*_NORMALIZE, *_PAD),
    ),
    "OneFormer": Processor(IMAGENET | _DETR_SIZE, (*_CROP, *_PAD)),
    "PoolFormer": Processor(_BICUBIC | IMAGENET | _shortest(224, 224) | {"crop_pct": 0.9}, (), "PoolFormer"),
    "Pvt": Processor(_BICUBIC | IMAGENET | _square(224)),
    "RfDetr": _DETR._replace(settings={"antialias": False}),
    "RTDetr": Processor(IMAGENET | _square(640) | {"default_to_square": False, "do_normalize": False}, _CROP),
    "Sam": Processor(IMAGENET | {"size": {"longest_edge": 1024}, "do_pad": True, "pad_size": 1024}),
    "Sam2": Processor(IMAGENET | _square(1024)),
    "Sapiens2": Processor(
        IMAGENET | {"size": {"height": 1024, "width": 768}, "crop_size": 224}, ("pad_size",), "Sapiens2"
    ),
    "Segformer": Processor(IMAGENET | _square(512), (*_CROP, *_PAD)),
    "Siglip": Processor(_BICUBIC | _HALVES | _square(224) | {"default_to_square": False}),
    "Swin2SR": Processor(
        {"do_resize": False, "do_normalize": False, "do_pad": True, "size_divisor": None},
        ("do_resize", "size", "resample", *_CROP, *_NORMALIZE), "Swin2SR",
    ),
    "TextNet": Processor(IMAGENET | _shortest(640) | {"crop_size": 224, "size_divisor": 32}, _PAD),
    "Tipsv2": _TIPS,
    "Tipsv2Dpt": _TIPS,
    "ViT": Processor(_HALVES | _square(224)),
    "Yolos": _DETR._replace(family="Yolos"),
}  # fmt: skip


def processor_of(config: Mapping[str, Any]) -> Processor:
    """The class that a preprocessor_config.json names. With no name, each key means what it does in the
    classes that have it."""
    if not (name := config.get("image_processor_type") or config.get("feature_extractor_type")):
        return _unnamed(config)
    stem = str(name).removesuffix("Fast").removesuffix("Pil")
    if found := PROCESSORS.get(stem.removesuffix("ImageProcessor").removesuffix("FeatureExtractor")):
        return found
    raise UnsupportedImageError(f"the image processor {str(name)[:100]!r} is not supported")


def _unnamed(config: Mapping[str, Any]) -> Processor:
    defaults = {
        "default_to_square": not (config.get("do_center_crop") or config.get("max_size")),
        **dict.fromkeys(
            ("max_size", "rescale_offset", "include_top", "do_flip_channel_order", "size_divisor")
        ),
    }
    if "crop_pct" in config:
        return Processor(defaults | {"crop_pct": None, "default_to_square": False}, family="ConvNext")
    if config.keys() & {"keep_aspect_ratio", "ensure_multiple_of"}:
        return Processor(defaults | {"keep_aspect_ratio": False, "ensure_multiple_of": 1}, family="DPT")
    return Processor(defaults)
