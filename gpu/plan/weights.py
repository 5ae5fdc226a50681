"""Constant operands, and how a convolution's are packed for the device."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu.errors import ModelError
from gpu.graph.ir import Conv
from gpu.graph.tensors import Array
from gpu.kernels.precision import DTYPES, Math
from gpu.kernels.problems import ConvProblem

_FLOAT16_PEAKS = (2.0**-10, 65504.0)
# A constant that is computed from a shape is a new array at each one, and is recognised by its content.
_MAX_HASHED_BYTES = 1 << 25


class TooLargeError(ModelError):
    """A weight overflows the precision."""


class Weight(NamedTuple):
    """A constant operand. Two with one `key` have the same values, whatever shape they were planned for.
    `values` packs it, and is called once, for the upload."""

    key: Hashable
    nbytes: int
    values: Callable[[], Array]


def constant_weight(layer: str, values: Array, dtype: str) -> Weight:
    identity = content_key(values) if values.nbytes <= _MAX_HASHED_BYTES else identity_key(values)
    nbytes = values.size * DTYPES[dtype].itemsize
    return Weight((layer, dtype, identity), nbytes, partial(np.asarray, values, DTYPES[dtype], "C"))


def unfolded_scale(layer: str, conv: Conv, memo: dict[object, Any]) -> Array | None:
    """The per-channel scale to keep out of float16 weights, if they would overflow or be subnormal with it.

    Each filter is then stored with a peak of 1.
    """
    peaks = filter_peaks(layer, conv, memo) * np.abs(conv.epilogue.scale)
    peak = peaks.max()
    if not np.isfinite(peak) or peak == 0 or _FLOAT16_PEAKS[0] <= peak <= _FLOAT16_PEAKS[1]:
        return None
    return np.where(peaks > 0, peaks, 1)


def filter_peaks(layer: str, conv: Conv, memo: dict[object, Any]) -> Array:
    """Each filter's largest magnitude. That takes a pass over the weights, so `memo` keeps it."""
    known = memo.get((layer, "peaks"))
    if known is None or identity_key(known[0]) != identity_key(conv.weight):
        own = np.maximum(conv.weight.max((1, 2, 3)), -conv.weight.min((1, 2, 3)))
        known = memo[layer, "peaks"] = conv.weight, own
    return np.asarray(known[1])


def conv_weights(layer: str, conv: Conv, problem: ConvProblem, scale: Array | None) -> dict[str, Weight]:
    """A convolution's constant operands by role. `scale` is the one that is kept out of the filters."""
    epilogue, math = conv.epilogue, problem.math
    weights = {}
    if not conv.has_computed_weight:
        folded = epilogue.scale if scale is None else epilogue.scale / scale
        key = (layer, identity_key(conv.weight), content_key(folded), problem.x.c, math)
        nbytes = problem.out_channels * problem.depth * math.itemsize
        weights["w"] = Weight(key, nbytes, partial(_filters, layer, conv, folded, problem))
    if scale is not None:
        weights["scale"] = vector_weight(layer, "scale", scale, Math.FP32)
    # A bias is never multiplied, so it has no need of TF32's rounding.
    weights["bias"] = vector_weight(layer, "bias", epilogue.bias, Math.FP32 if math is Math.TF32 else math)
    if epilogue.vectors:
        weights["vectors"] = vector_weight(layer, "vectors", np.stack(epilogue.vectors), Math.FP32)
    if conv.prologue and conv.prologue.vectors:
        weights["x_vectors"] = vector_weight(layer, "x_vectors", np.stack(conv.prologue.vectors), Math.FP32)
    return weights


def vector_weight(layer: str, role: str, values: Array, math: Math) -> Weight:
    key = (layer, role, content_key(values))
    return Weight(key, values.size * math.itemsize, partial(_narrow, layer, values, math))


def _filters(layer: str, conv: Conv, scale: Array, problem: ConvProblem) -> Array:
    """The filters with the scale folded in, in float64 before any rounding."""
    math = Math.FP32 if problem.math is Math.TF32 and problem.is_depthwise else problem.math
    return _narrow(
        layer, lay_out_filters(conv.weight * scale[:, None, None, None], conv.groups, problem), math
    )


def lay_out_filters(weight: Array, groups: int, problem: ConvProblem) -> Array:
    """Filters as the kernels read them. Input channels that a filter lacks (a fourth, or those of groups
    merged with its own) get zeros."""
    filters = weight.transpose(0, 2, 3, 1)
    if problem.is_depthwise:
        return filters[..., 0].transpose(1, 2, 0)
    own, width = filters.shape[3], problem.x.c // problem.groups
    if own == width:
        return filters
    wide, each = np.zeros((*filters.shape[:3], width), weight.dtype), len(filters) // groups
    for group in range(groups):
        taken, first = slice(group * each, (group + 1) * each), group % (groups // problem.groups) * own
        wide[taken, ..., first : first + own] = filters[taken]
    return wide


def _narrow(layer: str, values: Array, math: Math) -> Array:
    stored = math.round_weights(values)
    if np.isinf(stored).any() and not np.isinf(values).any():
        raise TooLargeError(f"the weights of {layer!r} are too large for {math}")
    return stored


def content_key(values: Array) -> Hashable:
    return values.dtype.char, hash(values.tobytes())


def identity_key(values: Array) -> Hashable:
    """An array's address and layout. That identifies its values for as long as a weight keeps it alive."""
    return values.__array_interface__["data"][0], values.shape, values.strides
