"""Operators that sort: TopK and NonMaxSuppression. Of equal keys, the lower index comes first."""

import numpy as np

from gpu.graph import ir
from gpu.graph.builder import (
    FLOATS,
    INT32,
    INT64,
    Argument,
    Builder,
    axis_of,
    constant,
    fits,
    integers,
    require,
)
from gpu.graph.tensors import Tensor


def top_k(
    g: Builder, x: Argument, k_input: Argument | None = None, *, axis: int = -1, k: int = 0, largest: int = 1,
    sorted: int = 1,
) -> list[Tensor]:  # fmt: skip
    axis, [count], source = axis_of(x, axis), integers(k_input, [k]), g.tensor(x)
    fits(0 <= count <= x.shape[axis], f"a length of {x.shape[axis]} has no top {count}")
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    last = source.transposed(order)
    ranked = g.reshape(_ranking(g, last, count, bool(largest)), (*last.shape[:-1], count))
    indices = ranked.transposed([order.index(other) for other in range(x.ndim)])
    return [g.fetch(source, [axis], "fetch(x, i)", i=indices), g.map("int64(i)", INT64, i=indices)]


def non_max_suppression(
    g: Builder, boxes: Argument, scores: Argument, max_output_boxes_per_class: Argument | None = None,
    iou_threshold: Argument | None = None, score_threshold: Argument | None = None, *,
    center_point_box: int = 0,
) -> Tensor:  # fmt: skip
    """NonMaxSuppression. Its result goes to the host, since its length depends on the data."""
    fits(scores.ndim == 3 and boxes.shape == (*scores.shape[::2], 4), "its boxes do not fit its scores")
    (images, classes, count), [limit] = scores.shape, integers(max_output_boxes_per_class, [0])
    threshold = 0.0 if iou_threshold is None else constant(iou_threshold).item()
    fits(0 <= threshold <= 1, "its iou_threshold is not between 0 and 1")
    first, second = (g.floats(boxes).sliced(2, range(start, start + 2)) for start in (0, 2))
    corners = g.new(boxes.shape, boxes.dtype, exact=True)
    texts = ("a - b * 0.5", "a + b * 0.5") if center_point_box else ("minimum(a, b)", "maximum(a, b)")
    for start, text in zip((0, 2), texts, strict=True):
        g.copy(g.map(text, a=first, b=second), corners.sliced(2, range(start, start + 2)))
    candidates = g.reshape(_ranking(g, g.floats(scores), count, largest=True), scores.shape)
    if score_threshold is not None:
        ranked = g.fetch(g.floats(scores), [2], "fetch(x, i)", i=candidates)
        least, none = g.reshape(score_threshold, ()), np.array(-1, np.int32)
        candidates = g.map(
            "where(least < score, i, none)", i=candidates, score=ranked, least=least, none=none
        )
    y = g.new((images, classes, max(0, min(limit, count))), INT32)
    g.emit(
        ir.NonMaxSuppression(threshold), {"boxes": corners, "candidates": g.row_major(candidates)}, {"y": y}
    )
    selected = g.on_host(g.source.origin, INT64)
    g.emit(ir.Transfer(compacts=True), {"x": y}, {"y": selected}, "to_host")
    return selected


def sort(g: Builder, keys: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """The lowest `kept` of each row of integers in rising order, and their indices."""
    (rows, length), span = keys.shape, ir.Sort.FIRST_SPAN
    op, reads = ir.Sort(length), {"keys": g.row_major(keys)}
    while True:
        shape = (rows, -(-length // span), min(kept, span))
        y, indices = g.new(shape, keys.dtype), g.new(shape, INT32)
        g.emit(op, reads, {"y": y, "y_indices": indices})
        if span >= length:
            return g.reshape(y, (rows, kept)), g.reshape(indices, (rows, kept))
        op, reads, span = ir.Sort(length, span), {"keys": y, "indices": indices}, span * ir.Sort.WAYS


def _ranking(g: Builder, x: Tensor, kept: int, largest: bool) -> Tensor:
    """[rows, kept]: the indices of the first few along the last axis."""
    require(x.dtype in FLOATS or (x.dtype.kind in "iu" and x.dtype != np.uint64), f"its input is {x.dtype}")
    text, dtype = ("sort_key(x)", INT32) if x.dtype in FLOATS else ("int64(x)", INT64)
    keys = g.map(f"complement({text})" if largest else text, dtype, x=x)
    return sort(g, g.reshape(keys, (x.size // x.shape[-1], x.shape[-1])), kept)[1]
