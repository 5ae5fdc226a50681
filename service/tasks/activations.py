"""Turns logits into probabilities."""

import numpy as np

from gpu.graph.tensors import Array
from service.protocol.errors import RequestError


def softmax(logits: Array) -> Array:
    """Along the last axis."""
    with np.errstate(invalid="ignore"):
        scores: Array = np.exp(logits - logits.max(-1, keepdims=True))
    scores /= scores.sum(-1, keepdims=True)
    return scores


def sigmoid(logits: Array) -> Array:
    with np.errstate(over="ignore"):
        scores: Array = 1 / (1 + np.exp(-logits))
    return scores


def finite(values: Array) -> Array:
    """Returns the values, or raises a 500 if any is NaN or infinite."""
    if not np.isfinite(values).all():
        message = "the model gave NaN or infinity for this image; try a wider --precision"
        raise RequestError(500, message, "failed")
    return values
