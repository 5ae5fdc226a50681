"""Greedy non-maximum suppression within each class."""

import numpy as np

from gpu.graph.tensors import Array

# Boxes are compared in blocks of this many, so that few calls do the work and none makes a large matrix.
_BLOCK = 128


def suppress_overlaps(boxes: Array, classes: Array, iou: float, top: int) -> Array:
    """The indices of the first `top` boxes that no kept box of their class overlaps by more than `iou`. The
    boxes are [x1, y1, x2, y2], best first."""
    columns, kept = np.vstack([boxes.T, classes], dtype=np.float32), list[int]()
    for start in range(0, len(boxes), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        if kept:
            block = block[~_overlap(columns[:, kept], columns[:, block], iou).any(0)]
        overlaps, is_gone = _overlap(columns[:, block], columns[:, block], iou), np.zeros(len(block), bool)
        for at, index in enumerate(block.tolist()):
            if not is_gone[at]:
                kept.append(index)
                is_gone |= overlaps[at]
        if len(kept) >= top:
            break
    return np.array(kept[:top], np.intp)


def _overlap(first: Array, second: Array, iou: float) -> Array:
    """For each pair of columns of [x1, y1, x2, y2, class]: whether they are of one class and overlap."""
    a, b = np.ascontiguousarray(first)[:, :, None], np.ascontiguousarray(second)[:, None, :]
    width, height = (np.maximum(np.minimum(a[k + 2], b[k + 2]) - np.maximum(a[k], b[k]), 0) for k in (0, 1))
    common, areas = width * height, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    overlaps: Array = (common > iou * (areas - common)) & (a[4] == b[4])
    return overlaps
