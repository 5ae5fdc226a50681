"""Object detection: boxes in the upright image's pixels, with masks or keypoints where a model has them."""

from typing import Any

import numpy as np

from gpu.graph.tensors import Array
from service.models.description import ModelDescription
from service.protocol.errors import over_limit
from service.tasks.activations import finite
from service.tasks.detection import detr, named, yolo
from service.tasks.detection.candidates import Candidates
from service.tasks.detection.masks import instance_mask
from service.tasks.detection.nms import suppress_overlaps
from service.tasks.geometry import Geometry
from service.tasks.png import png_text
from service.tasks.task import Effort, Outputs, PredictTask, Query, Result

CONFIDENCE, IOU, TOP_DETECTIONS = 0.25, 0.7, 300
_MAX_CANDIDATES = 30_000


class Detect(PredictTask):
    """Reads the outputs with the first head that they fit. A model that selects its own detections gets NMS
    only if the query has an `iou`."""

    parameters = ("confidence", "iou", "top")

    def __init__(self, model: ModelDescription) -> None:
        super().__init__(model)
        if not (head := named.head_of(model) or detr.head_of(model) or yolo.head_of(model)):
            raise self.misfit(
                "one of YOLO's layouts, DETR's logits and pred_boxes, or boxes, labels and scores"
            )
        self._head, self.outputs = head, head.outputs

    @staticmethod
    def is_declared(model: ModelDescription) -> bool:
        metadata = model.metadata
        is_yolo = bool(metadata.yolo and metadata.yolo.task in ("", "detect", "segment", "pose", "obb"))
        is_named = bool(named.head_of(model)) or "pred_boxes" in model.outputs
        return is_yolo or is_named or metadata.architecture.endswith("ForObjectDetection")

    def effort(self, query: Query) -> Effort:
        return "long" if self._head.has_masks or (query.top or 0) > TOP_DETECTIONS else "slow"

    def result(self, outputs: Outputs, geometry: Geometry, query: Query) -> Result:
        found = self._head.candidates(
            outputs, geometry, CONFIDENCE if query.confidence is None else query.confidence
        )
        order, top = np.argsort(-found.scores, kind="stable")[:_MAX_CANDIDATES], query.top or TOP_DETECTIONS
        if self._head.needs_nms or query.iou is not None:
            iou = IOU if query.iou is None else query.iou
            order = order[suppress_overlaps(finite(found.boxes[order]), found.classes[order], iou, top)]
        kept, labels = order[:top], self.labels
        boxes = _on_image(finite(found.boxes[kept]).reshape(-1, 2, 2), geometry).reshape(-1, 4)
        detections: list[dict[str, Any]] = [
            {"index": index, "label": labels.get(index) or None, "score": score, "box": box}
            for index, score, box in zip(
                found.classes[kept].tolist(), finite(found.scores[kept]), boxes, strict=True
            )
        ]
        if found.keypoints is not None:
            for detection, points in zip(
                detections, _on_image(finite(found.keypoints[kept]), geometry), strict=True
            ):
                detection["keypoints"] = points
        return {"detections": _with_masks(detections, found, kept, geometry, query)}


def _on_image(points: Array, geometry: Geometry) -> Array:
    """Points whose last axis starts with x and y in the input, in the image's pixels."""
    points = points.astype(np.float32, order="C")
    points[..., 0], points[..., 1] = geometry.x.to_image(points[..., 0]), geometry.y.to_image(points[..., 1])
    return points


def _with_masks(
    detections: list[dict[str, Any]], found: Candidates, kept: Array, geometry: Geometry, query: Query
) -> list[dict[str, Any]]:
    """Adds any masks. Where they are cut to their boxes, a detection whose mask is empty goes, as in
    Ultralytics."""
    if not (masks := found.masks):
        return detections
    if (pixels := len(kept) * geometry.x.length * geometry.y.length) > (
        limit := query.settings.max_output_size
    ):
        what, advice = (
            f"{len(kept)} masks have {pixels:,} pixels",
            "give a lower top, or send a smaller image",
        )
        raise over_limit(what, f"{limit:,}", "--max-output-size", advice)
    with_masks = []
    for detection, index in zip(detections, kept.tolist(), strict=True):
        mask = instance_mask(
            finite(masks.of(index)), geometry, detection["box"] if masks.end_at_box else None
        )
        if mask.any() or not masks.end_at_box:
            with_masks.append(detection | {"mask": png_text(mask)})
    return with_masks


TASK = Detect
