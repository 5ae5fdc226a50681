"""Constant operands, and how a convolution's are packed for the device."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu.errors import ModelError
from gpu.graph.ir import Conv
from gpu.graph.tensors import Array
from gpu.kernels.precision import DTYPES, Precision
from gpu.kernels.problems import ConvProblem

_FLOAT16_PEAKS = (2.0**-10, 65504.0)
_MOST_HASHED_BYTES = 1 << 18


class TooLargeError(ModelError):
    """A weight overflows the precision."""


class Weight(NamedTuple):
    """Two with one `key` have the same values, whatever shape they were planned for. `values` is called
    once, to upload it."""

    key: Hashable
    nbytes: int
    values: Callable[[], Array]


def constant_weight(layer: str, values: Array, dtype: str) -> Weight:
    identity = _content(values) if values.nbytes <= _MOST_HASHED_BYTES else _place(values)
    nbytes = values.size * DTYPES[dtype].itemsize
    return Weight((layer, dtype, identity), nbytes, partial(np.asarray, values, DTYPES[dtype], "C"))


@dataclass(frozen=True)
class ConvWeights:
    """One model's, in one precision. It remembers each filter's peak, which takes a pass over the weights."""

    precision: Precision
    _peaks: dict[Hashable, tuple[Array, Array]] = field(default_factory=dict)

    def copy(self) -> "ConvWeights":
        """For one more shape, whose own constants it should not keep alive."""
        return ConvWeights(self.precision, dict(self._peaks))

    def scale_to_keep(self, conv: Conv) -> Array | None:
        """Where the folded weights would overflow float16 or be subnormal in it, each filter is stored with
        a peak of 1, and this scale is applied to its sums."""
        if self.precision is not Precision.FP16:
            return None
        if (key := _place(conv.weight)) not in self._peaks:
            self._peaks[key] = (
                conv.weight,
                np.maximum(conv.weight.max((1, 2, 3)), -conv.weight.min((1, 2, 3))),
            )
        peaks = self._peaks[key][1] * np.abs(conv.epilogue.scale)
        peak = peaks.max()
        if not np.isfinite(peak) or peak == 0 or _FLOAT16_PEAKS[0] <= peak <= _FLOAT16_PEAKS[1]:
            return None
        return np.where(peaks > 0, peaks, 1)

    def of(self, layer: str, conv: Conv, problem: ConvProblem, kept: Array | None) -> dict[str, Weight]:
        epilogue, precision = conv.epilogue, self.precision
        folded = epilogue.scale if kept is None else epilogue.scale / kept
        key = (layer, _place(conv.weight), _content(folded), problem.x.c, problem.compensated)
        nbytes = problem.out_channels * problem.depth * precision.itemsize
        weights = {"w": Weight(key, nbytes, partial(_filters, layer, conv, folded, problem))}
        if kept is not None:
            weights["scale"] = _vector(layer, "scale", kept, Precision.FP32)
        # A bias is never multiplied, so it has no need of TF32's rounding.
        exact = Precision.FP32 if precision is Precision.TF32 else precision
        weights["bias"] = _vector(layer, "bias", epilogue.bias, exact)
        if epilogue.vectors:
            weights["vectors"] = _vector(layer, "vectors", np.stack(epilogue.vectors), Precision.FP32)
        return weights


def _vector(layer: str, role: str, values: Array, precision: Precision) -> Weight:
    key = (layer, role, _content(values))
    return Weight(key, values.size * precision.itemsize, partial(_narrow, layer, values, precision))


def _filters(layer: str, conv: Conv, scale: Array, problem: ConvProblem) -> Array:
    """The scale is folded in float64, before any rounding. The input channels that a filter does not have,
    a fourth or those of the groups that its own was joined with, get zeros."""
    scaled = conv.weight.transpose(0, 2, 3, 1) * scale[:, None, None, None]
    is_exact = problem.precision is Precision.TF32 and (problem.is_depthwise or problem.compensated)
    precision = Precision.FP32 if is_exact else problem.precision
    if problem.is_depthwise:
        return _narrow(layer, scaled[..., 0].transpose(1, 2, 0), precision)
    own, width = scaled.shape[3], problem.x.c // problem.groups
    if own == width:
        return _narrow(layer, scaled, precision)
    wide, each = np.zeros((*scaled.shape[:3], width)), len(scaled) // conv.groups
    for group in range(conv.groups):
        filters, first = (
            slice(group * each, (group + 1) * each),
            group % (conv.groups // problem.groups) * own,
        )
        wide[filters, ..., first : first + own] = scaled[filters]
    return _narrow(layer, wide, precision)


def _narrow(layer: str, values: Array, precision: Precision) -> Array:
    stored = precision.round_weights(values)
    if np.isinf(stored).any() and not np.isinf(values).any():
        raise TooLargeError(f"the weights of {layer!r} are too large for {precision}")
    return stored


def _content(values: Array) -> Hashable:
    return values.dtype.char, hash(values.tobytes())


def _place(values: Array) -> Hashable:
    """It stands for the values as long as the array is kept, which every weight with this key does."""
    return values.__array_interface__["data"][0], values.shape, values.strides
