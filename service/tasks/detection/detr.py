"""DETR and its successors in transformers: `logits` and `pred_boxes` for each query."""

from functools import partial

import numpy as np

from service.models.description import ModelDescription
from service.tasks.activations import sigmoid, softmax
from service.tasks.detection.candidates import Candidates, Head, above, corners, from_fractions
from service.tasks.geometry import Geometry
from service.tasks.task import Outputs

_OUTPUTS = ("logits", "pred_boxes")
# These have a last class for no object. The others score each class alone, with a sigmoid.
_WITH_SOFTMAX = ("DetrFor", "YolosFor", "TableTransformerFor")
# These keep their 100 best pairs of a query and a class. The others keep as many as there are queries.
_WITH_100 = ("ConditionalDetrFor", "DeformableDetrFor", "DabDetrFor", "LwDetrFor")


def head_of(model: ModelDescription) -> Head | None:
    if not model.outputs.keys() >= set(_OUTPUTS) or len(shape := model.shape("logits")) not in (0, 3):
        return None
    if architecture := model.metadata.architecture:
        has_softmax = architecture.startswith(_WITH_SOFTMAX)
    else:
        has_softmax = shape[2:] != (len(model.labels["logits"]),)
    limit = 100 if architecture.startswith(_WITH_100) else None
    return Head(_OUTPUTS, _best_of_each_query if has_softmax else partial(_best_pairs, limit))


def _best_of_each_query(outputs: Outputs, geometry: Geometry, confidence: float) -> Candidates:
    scores = softmax(outputs["logits"][0].astype(np.float32))[:, :-1]
    found = above(best := scores.max(1), confidence)
    boxes = from_fractions(corners(outputs["pred_boxes"][0, found]), geometry)
    return Candidates(boxes, best[found], scores[found].argmax(1))


def _best_pairs(limit: int | None, outputs: Outputs, geometry: Geometry, confidence: float) -> Candidates:
    logits = outputs["logits"][0].astype(np.float32)
    found = above(scores := sigmoid(logits.ravel()), confidence)
    found = found[np.argsort(-scores[found], kind="stable")[: limit or len(logits)]]
    queries, classes = np.divmod(found, logits.shape[1])
    return Candidates(
        from_fractions(corners(outputs["pred_boxes"][0, queries]), geometry), scores[found], classes
    )
