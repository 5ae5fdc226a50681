"""Detectors whose outputs are named boxes, labels and scores, as torchvision's and RT-DETR's own exports."""

import numpy as np

from gpu.graph.tensors import Array
from service.models.description import ModelDescription
from service.tasks.detection.candidates import Candidates, Head, Masks, above
from service.tasks.geometry import Geometry
from service.tasks.task import Outputs

_REQUIRED, _OPTIONAL = ("labels", "boxes", "scores"), ("masks", "keypoints")


def head_of(model: ModelDescription) -> Head | None:
    if not model.outputs.keys() >= set(_REQUIRED) or model.shape("boxes")[-1:] not in ((), (4,)):
        return None
    names = tuple(name for name in (*_REQUIRED, *_OPTIONAL) if name in model.outputs)
    return Head(names, _candidates, has_masks="masks" in names)


def _candidates(outputs: Outputs, geometry: Geometry, confidence: float) -> Candidates:
    """Boxes are [x1, y1, x2, y2] in the input's pixels, and masks are probabilities."""
    own = {name: y[0] if outputs["boxes"].ndim == 3 else y for name, y in outputs.items()}
    found = above(scores := own["scores"].ravel(), confidence)

    def mask(index: int) -> Array:
        probabilities: Array = own["masks"][found[index]].astype(np.float32)
        return probabilities.reshape(probabilities.shape[-2:]) - 0.5

    return Candidates(
        own["boxes"][found].astype(np.float32),
        scores[found].astype(np.float32),
        own["labels"].ravel()[found].astype(np.intp),
        own["keypoints"][found] if "keypoints" in own else None,
        Masks(mask, end_at_box=False) if "masks" in own else None,
    )
