"""Finds the highest of a model's scores."""

from collections.abc import Mapping

import numpy as np

from gpu.graph.tensors import Array
from service.protocol.tensors import STRINGS

# Rows up to this length are sorted all at once. Longer ones are partitioned, one by one.
_SORTED_WHOLE = 32
_CHUNK_ELEMENTS = 1 << 20


def classification(output: Array, count: int, has_batch: bool, labels: Mapping[int, str]) -> Array:
    """Formats Triton's classification extension: "value:index:label" for the largest values of each row, or
    of the whole output."""
    rows = output.reshape(len(output) if has_batch else 1, -1 if output.size else 0)
    form = "f" if output.dtype.kind == "f" else "d"

    def entries(row: Array, best: list[int]) -> list[str]:
        pairs = zip(row[best].tolist(), best, strict=True)
        return [f"{value:{form}}:{i}" + (f":{labels[i]}" if labels.get(i) else "") for value, i in pairs]

    if rows.shape[1] > _SORTED_WHOLE:
        bests = [best_indices(row, count) for row in rows]
    else:
        bests = np.argsort(-rows.astype(np.float64), kind="stable")[:, :count].tolist()
    listed = list(map(entries, rows, bests))
    return np.array(listed if has_batch else listed[0], STRINGS)


def best_indices(scores: Array, count: int) -> list[int]:
    """The indices of the `count` highest scores. Of equal scores the first wins, and NaN comes last. A long
    row goes in chunks, so that it is never copied whole."""
    best = _best(scores[:_CHUNK_ELEMENTS], count)
    for start in range(_CHUNK_ELEMENTS, len(scores), _CHUNK_ELEMENTS):
        near = np.concatenate([best, np.arange(start, min(start + _CHUNK_ELEMENTS, len(scores)))])
        best = near[_best(scores[near], count)]
    return list(best.tolist())


def _best(scores: Array, count: int) -> Array:
    losses = np.negative(scores, dtype=np.float64)
    if count >= len(losses):
        return losses.argsort(kind="stable")
    [near] = (~(losses > np.partition(losses, count - 1)[count - 1])).nonzero()
    best: Array = near[losses[near].argsort(kind="stable")[:count]]
    return best
