"""An object's mask at the image's size."""

import math

import numpy as np

from gpu.graph.tensors import Array
from service.tasks.bilinear import Taps
from service.tasks.geometry import Geometry
from service.tasks.resizing import strips


def instance_mask(scores: Array, geometry: Geometry, box: Array | None) -> Array:
    """Where a map over the model's input is above 0, once it is resized to the image. Only the pixels in the
    `box`, if there is one, are computed."""
    mask = np.zeros((geometry.y.length, geometry.x.length), bool)
    left, top, right, bottom = (0, 0, *mask.shape[::-1]) if box is None else map(math.ceil, box)
    if right > left and bottom > top:
        down = Taps.onto_image(geometry.y, scores.shape[0]).part(slice(top, bottom))
        widened = Taps.onto_image(geometry.x, scores.shape[1]).part(slice(left, right)).along(scores, 1)
        for start, stop in strips(right - left, bottom - top):
            mask[top + start : top + stop, left:right] = down.part(slice(start, stop)).along(widened, 0) > 0
    return mask
