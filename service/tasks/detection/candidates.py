"""What every detector's head gives: the candidates whose scores pass a threshold."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu.graph.tensors import Array
from service.tasks.geometry import Geometry
from service.tasks.task import Outputs


class Masks(NamedTuple):
    """`of` makes a candidate's map over the whole input, which is above 0 inside the object. Masks that
    `end_at_box` mean nothing outside their boxes."""

    of: Callable[[int], Array]
    end_at_box: bool


class Candidates(NamedTuple):
    """Detections in any order. `boxes` are [x1, y1, x2, y2] and `keypoints` start with x and y, in the pixels
    of the model's input."""

    boxes: Array
    scores: Array
    classes: Array
    keypoints: Array | None = None
    masks: Masks | None = None


class Head(NamedTuple):
    """One model's layout: the `outputs` that it reads, and how it finds the `candidates` over a score."""

    outputs: tuple[str, ...]
    candidates: Callable[[Outputs, Geometry, float], Candidates]
    needs_nms: bool = False
    has_masks: bool = False


def above(scores: Array, confidence: float) -> Array:
    """The indices of the scores over a threshold. NaN is kept, so that it is reported."""
    return np.flatnonzero(~(scores <= confidence))


def corners(centres_and_sizes: Array) -> Array:
    """Boxes of [x, y, width, height] about their centres, as [x1, y1, x2, y2]."""
    boxes = centres_and_sizes.astype(np.float32)
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], 1)


def from_fractions(boxes: Array, geometry: Geometry) -> Array:
    """Boxes in fractions of the input without its padding, in the input's pixels."""
    left, top, width, height = geometry.window
    pixels: Array = boxes * np.array([width, height] * 2, np.float32) + np.array([left, top] * 2, np.float32)
    return pixels
