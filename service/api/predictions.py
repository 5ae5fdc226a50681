"""A classifier's answer."""

from collections.abc import Mapping

import numpy as np

from gpu.graph.tensors import Array
from service.api.schemas import Prediction
from service.errors import RequestError


def top_classes(
    row: Array, are_probabilities: bool, labels: Mapping[int, str], count: int
) -> list[Prediction]:
    scores = row.astype(np.float64)
    if not are_probabilities:
        with np.errstate(invalid="ignore"):
            scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    if not np.isfinite(scores).all():
        raise RequestError(
            500, "the model gave NaN or infinity for this image; try a wider --precision", "failed"
        )
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [Prediction(index=index, label=labels.get(index) or None, score=scores[index]) for index in best]
