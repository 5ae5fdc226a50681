"""YOLO's layouts. Each has a row or a column for a candidate, which may end in keypoints or in the
coefficients of a second output's prototype masks.

    v8 and later            [N, 4 + classes, anchors]    x, y, width, height, each class's score
    v5                      [N, anchors, 5 + classes]    x, y, width, height, objectness, each class's score
    NMS inside, v10, v26    [N, detections, 6]           x1, y1, x2, y2, score, class
    v7 with NMS inside      [detections, 7]              image, x1, y1, x2, y2, class, score
    Ultralytics' RT-DETR    [N, queries, 6]              x, y, width, height in fractions, score, class
    its earlier releases    [N, queries, 4 + classes]    the same box, each class's score
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gpu.errors import InputError
from gpu.graph.tensors import Array, Dims
from service.models.description import ModelDescription
from service.models.ultralytics import YoloMetadata
from service.tasks.detection.candidates import Candidates, Head, Masks, above, corners, from_fractions
from service.tasks.geometry import Geometry
from service.tasks.task import Outputs

# Reads an output whose candidates end in so many extra values. Returns those beside the candidates.
Layout = Callable[[Array, int, Geometry, float], tuple[Candidates, Array]]
# With no metadata, an output of six values for each of more rows than this is v5's for one class.
_MAX_SELECTED = 1000


def head_of(model: ModelDescription) -> Head | None:
    yolo, (name, *others) = model.metadata.yolo, sorted(model.outputs, key=lambda y: len(model.shape(y)) > 3)
    if yolo and yolo.task == "obb":
        raise InputError("oriented boxes are not supported; send images to /image, or tensors to /infer")
    prototypes = next((other for other in others if len(model.shape(other)) == 4), None)
    keypoints = yolo.keypoints if yolo else None
    extra = model.shape(prototypes)[1] if prototypes else math.prod(keypoints or (0,))
    classes = len(yolo.names) if yolo else len(model.labels[name])
    if not (layout := _layout(model.shape(name), extra, classes, yolo)):
        return None

    def candidates(outputs: Outputs, geometry: Geometry, confidence: float) -> Candidates:
        found, extras = layout(outputs[name], extra, geometry, confidence)
        if prototypes:
            masks = partial(_mask, extras, outputs[prototypes][0].astype(np.float32, copy=False))
            return found._replace(masks=Masks(masks, end_at_box=True))
        return found._replace(keypoints=extras.reshape(len(extras), *keypoints)) if keypoints else found

    names = (name, prototypes) if prototypes else (name,)
    return Head(names, candidates, layout in (_v8, _v8_by_rows, _v5), bool(prototypes))


def _layout(shape: Dims, extra: int, classes: int, yolo: YoloMetadata | None) -> Layout | None:
    """Tells the layout from the shape, and from the number of classes where that is not 0."""
    if len(shape) != 3:
        return _v7_selected if shape[1:] == (7,) else None
    rows, columns = shape[1], shape[2] - extra
    if yolo and yolo.is_rt_detr:
        return _rt_detr if columns in (6, 4 + classes) else None
    if yolo and yolo.selects and columns == 6:
        return _selected
    if rows - extra == 4 + classes > 4 or (not classes and 4 < rows - extra < columns):
        return _v8
    if columns == 6 and (yolo.task if yolo else rows <= _MAX_SELECTED):
        return _selected
    if columns == 5 + classes > 5 or (not classes and columns > 5):
        return _v5
    return _v8_by_rows if columns == 4 + classes > 4 else None


def _v8(output: Array, extra: int, geometry: Geometry, confidence: float) -> tuple[Candidates, Array]:
    end = output.shape[1] - extra
    found = above(best := _highest(output[0, 4:end]), confidence)
    rows = output[0][:, found].T.astype(np.float32)
    return Candidates(corners(rows[:, :4]), best[found].astype(np.float32), rows[:, 4:end].argmax(1)), rows[
        :, end:
    ]


def _highest(scores: Array) -> Array:
    """Each column's highest probability. NumPy is slow with float16, whose bits rank as its values do."""
    highest: Array = (
        scores.view(np.int16).max(0).view(np.float16) if scores.dtype == np.float16 else scores.max(0)
    )
    return highest


def _v8_by_rows(output: Array, extra: int, geometry: Geometry, confidence: float) -> tuple[Candidates, Array]:
    return _v8(output.transpose(0, 2, 1), extra, geometry, confidence)


def _v5(output: Array, extra: int, geometry: Geometry, confidence: float) -> tuple[Candidates, Array]:
    end, rows = output.shape[2] - extra, output[0, above(output[0, :, 4], confidence)].astype(np.float32)
    scores = rows[:, 5:end] * rows[:, 4:5]
    found = above(best := scores.max(1), confidence)
    return Candidates(corners(rows[found, :4]), best[found], scores[found].argmax(1)), rows[found, end:]


def _selected(output: Array, extra: int, geometry: Geometry, confidence: float) -> tuple[Candidates, Array]:
    rows = output[0, above(output[0, :, 4], confidence)].astype(np.float32)
    return Candidates(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.intp)), rows[:, 6:]


def _v7_selected(
    output: Array, extra: int, geometry: Geometry, confidence: float
) -> tuple[Candidates, Array]:
    return _selected(output[None, output[:, 0] == 0][..., [1, 2, 3, 4, 6, 5]], 0, geometry, confidence)


def _rt_detr(output: Array, extra: int, geometry: Geometry, confidence: float) -> tuple[Candidates, Array]:
    if output.shape[2] == 6 and not (output[0, :, 5] % 1).any():
        found, extras = _selected(output, 0, geometry, confidence)
        found = found._replace(boxes=corners(found.boxes))
    else:
        found, extras = _v8_by_rows(output, 0, geometry, confidence)
    return found._replace(boxes=from_fractions(found.boxes, geometry)), extras


def _mask(coefficients: Array, prototypes: Array, index: int) -> Array:
    # einsum uses no BLAS, whose threads would compete with the other workers.
    logits: Array = np.einsum("c,chw->hw", coefficients[index], prototypes)
    return logits
