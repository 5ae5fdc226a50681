"""Reads the metadata that Ultralytics' and YOLOv5's exporters put in an ONNX file."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpu.errors import UserError

_LETTERBOX_GREY = 114
_MAX_LITERAL_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class YoloMetadata:
    """What the exporter says of a model. YOLOv5's own gives only `names` and `stride`, so its `task` is
    empty. A model that `selects` its detections has NMS inside, or needs none."""

    task: str
    names: Mapping[int, str]
    stride: int
    size: tuple[int, int]
    keypoints: tuple[int, int] | None = None
    selects: bool = False
    is_rt_detr: bool = False


def read_yolo_metadata(metadata: Mapping[str, str]) -> YoloMetadata | None:
    """Parses a file's metadata, if it is theirs. Its values are Python literals."""
    if not {"names", "stride"} <= metadata.keys() and metadata.get("author") != "Ultralytics":
        return None

    def literal(key: str, default: Any) -> Any:
        return ast.literal_eval(metadata[key][:_MAX_LITERAL_CHARACTERS]) if key in metadata else default

    try:
        names, size, keypoints = literal("names", {}), literal("imgsz", 640), literal("kpt_shape", None)
        height, width = (size, size) if isinstance(size, int) else size
        return YoloMetadata(
            metadata.get("task", ""),
            {
                int(i): str(name)
                for i, name in (names.items() if isinstance(names, dict) else enumerate(names))
            },
            int(literal("stride", 32)),
            (int(height), int(width)),
            (int(keypoints[0]), int(keypoints[1])) if keypoints else None,
            bool(literal("end2end", False) or literal("args", {}).get("nms")),
            "RTDETR" in metadata.get("head", metadata.get("description", "")).upper().replace("-", ""),
        )
    except (AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(f"its Ultralytics metadata cannot be read: {error}") from error


def yolo_settings(yolo: YoloMetadata) -> dict[str, Any]:
    """The image settings of Ultralytics' predictor for one image."""
    if yolo.task == "classify":
        return {"size": yolo.size, "keep_aspect": yolo.size[0] == yolo.size[1], "crop_rounding": "even"}
    if yolo.is_rt_detr:
        return {"size": yolo.size, "antialias": False}
    return {
        "resize": "contain",
        "resize_to": yolo.size,
        "resize_rounding": "even",
        "antialias": False,
        "pad_multiple": yolo.stride,
        "pad_value": _LETTERBOX_GREY,
    }
