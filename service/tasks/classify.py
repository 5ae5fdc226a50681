"""Image classification: turns a model's scores into its top classes."""

from collections.abc import Mapping

import numpy as np

from gpu.graph.tensors import Array
from service.protocol.errors import RequestError
from service.protocol.tensors import STRINGS

# Rows up to this length are sorted all at once. Longer ones are partitioned, one by one.
_SORTED_WHOLE = 32
_CHUNK_ELEMENTS = 1 << 20


def class_scores(outputs: Mapping[str, Array], rows: int) -> Array | None:
    """The first row's scores, if the outputs are a classifier's: one float tensor of [rows, classes]."""
    first, *others = outputs.values()
    if others or first.ndim != 2 or first.dtype.kind != "f" or len(first) != rows or first.shape[1] < 2:
        return None
    scores: Array = first[0]
    return scores


def top_classes(
    row: Array, are_probabilities: bool, labels: Mapping[int, str], count: int
) -> list[dict[str, object]]:
    """Lists the `count` best classes with their probabilities. Logits go through a softmax first."""
    scores = row.astype(np.float64)
    if not are_probabilities:
        with np.errstate(invalid="ignore"):
            scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    if not np.isfinite(scores).all():
        raise RequestError(
            500, "the model gave NaN or infinity for this image; try a wider --precision", "failed"
        )
    return [
        {"index": index, "label": labels.get(index) or None, "score": float(scores[index])}
        for index in _best(scores, count)
    ]


def classification(output: Array, count: int, has_batch: bool, labels: Mapping[int, str]) -> Array:
    """Formats Triton's classification extension: "value:index:label" for the largest values of each row, or
    of the whole output."""
    rows = output.reshape(len(output) if has_batch else 1, -1 if output.size else 0)
    form = "f" if output.dtype.kind == "f" else "d"

    def entries(row: Array, best: list[int]) -> list[str]:
        pairs = zip(row[best].tolist(), best, strict=True)
        return [f"{value:{form}}:{i}" + (f":{labels[i]}" if labels.get(i) else "") for value, i in pairs]

    if rows.shape[1] > _SORTED_WHOLE:
        bests = [_best(row, count) for row in rows]
    else:
        bests = np.argsort(-rows.astype(np.float64), kind="stable")[:, :count].tolist()
    listed = list(map(entries, rows, bests))
    return np.array(listed if has_batch else listed[0], STRINGS)


def _best(scores: Array, count: int) -> list[int]:
    """The indices of the `count` highest scores. Of equal scores the first wins, and NaN comes last. A long
    row goes in chunks, so that it is never copied whole."""
    best = np.arange(0)
    for start in range(0, len(scores), _CHUNK_ELEMENTS):
        near = np.concatenate([best, np.arange(start, min(start + _CHUNK_ELEMENTS, len(scores)))])
        losses = -scores[near].astype(np.float64)
        if count < len(near):
            is_near = ~(losses > np.partition(losses, count - 1)[count - 1])
            near, losses = near[is_near], losses[is_near]
        best = near[np.argsort(losses, kind="stable")[:count]]
    return list(best.tolist())
