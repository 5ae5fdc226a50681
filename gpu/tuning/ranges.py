"""A tensor's histogram over the calibration inputs, and the range that each method takes from it."""

import numpy as np

from gpu.graph.tensors import Array
from gpu.plan.calibration import Method

# A bin is a float32's leading bits, so one pass needs no range. It is 1/256 of its values wide at most.
_DROPPED_BITS = 15
_BINS = 1 << (31 - _DROPPED_BITS)
_FINITE_BINS = 0x7F800000 >> _DROPPED_BITS
_EDGES = (np.arange(_FINITE_BINS + 1, dtype=np.uint32) << _DROPPED_BITS).view(np.float32).astype(np.float64)
_PERCENTILE = 99.999
_ENTROPY_BINS = 2048
_LEVELS = 128


class Histogram:
    """The counts of a tensor's positive and negative magnitudes, and its extremes."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS), np.int64)
        self.low = self.high = 0.0

    @property
    def is_finite(self) -> bool:
        return not self._counts[:, _FINITE_BINS:].any()

    def add(self, values: Array) -> None:
        bits = np.ascontiguousarray(values, np.float32).ravel().view(np.uint32)
        self._counts += np.bincount(bits >> _DROPPED_BITS, minlength=2 * _BINS).reshape(2, _BINS)
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))

    def range(self, method: Method) -> tuple[float, float]:
        if method == "minmax" or self.low == self.high:
            return self.low, self.high
        if method == "percentile":
            outside = self._counts.sum() * (1 - _PERCENTILE / 100)
            high, low = (_EDGES[np.count_nonzero(side[::-1].cumsum() > outside)] for side in self._counts)
        else:
            high = low = self._least_divergent()
        return max(self.low, -float(low)), min(self.high, float(high))

    def _least_divergent(self) -> float:
        """The limit at which rounding changes the distribution of the magnitudes least, by their
        Kullback-Leibler divergence. Zeros are exact at any limit, and are left out."""
        edges = np.linspace(0, max(-self.low, self.high), _ENTROPY_BINS + 1)
        below = np.concatenate([[0, 0], self._counts.sum(0)[1:_FINITE_BINS].cumsum()])
        counts = np.diff([*np.interp(edges[:-1], _EDGES, below), below[-1]])

        def divergence(length: int) -> float:
            kept, level = counts[:length], np.arange(length) * _LEVELS // length
            clipped = np.append(kept[:-1], counts[length - 1 :].sum())
            used = clipped > 0
            rounded = (np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1))[level][used]
            p, q = clipped[used] / clipped.sum(), np.maximum(rounded, 1e-9) / max(kept.sum(), 1e-9)
            return float(np.sum(p * np.log(p / q)))

        return float(edges[min(range(_ENTROPY_BINS, _LEVELS - 1, -16), key=divergence)])
