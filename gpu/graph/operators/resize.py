"""Resize. Each output position's sources and weights become tables, which a formula reads."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpu.graph.builder import (
    FLOAT32,
    Argument,
    Builder,
    Ints,
    along,
    axis_of,
    constant,
    fits,
    integers,
    require,
)
from gpu.graph.tensors import VECTOR, Array, Tensor

_MAX_TAPS = 16
_MIN_SEPARATED_ELEMENTS = 1 << 15
_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn",
)  # fmt: skip


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def taps(self, length: int, size: int, scale: np.float32) -> tuple[Array, Array]:
        """The source indices and weights of each output position, each [taps, size]."""
        source = self._source(length, size, scale)
        if self.mode == "nearest":
            nearest = {
                "floor": np.floor(source),
                "ceil": np.ceil(source),
                "round_prefer_floor": np.ceil(source - 0.5),
                "round_prefer_ceil": np.floor(source + 0.5),
                "old": np.ceil(source) if scale < 1 else np.floor(source),
            }[self.rounding]
            return nearest.clip(0, length - 1).astype(np.int32)[None], np.ones((1, size), np.float32)
        squeeze = min(float(scale), 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        index = np.floor(source) + np.arange(1 - reach, reach + 1)[:, None]
        distance, a = np.abs(index - source) * squeeze, self.cubic_coefficient
        if self.mode == "linear":
            weight = np.maximum(1 - distance, 0)
        else:
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weight = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
        if self.exclude_outside:
            weight *= (index >= 0) & (index < length)
        return index.clip(0, length - 1).astype(np.int32), (weight / weight.sum(0)).astype(np.float32)

    def _source(self, length: int, size: int, scale: np.float32) -> Array:
        """Each output's source coordinate, in float32 like ONNX Runtime's: the last bit can pick a pixel."""
        at, half = np.arange(size, dtype=np.float32), np.float32(0.5)
        match self.coordinates:
            case "asymmetric":
                return at / scale
            case "align_corners":
                return at * np.float32(length - 1) / np.float32(max(1, size - 1))
            case "tf_half_pixel_for_nn":
                return (at + half) / scale
            case "pytorch_half_pixel" if size == 1:
                return at
            case "half_pixel_symmetric":
                return np.asarray(length / 2 * (1 - size / (scale * length)) + (at + half) / scale - half)
        return (at + half) / scale - half


def resize(
    g: Builder, x: Argument, roi: Argument | None = None, scales: Argument | None = None,
    sizes: Argument | None = None, *, antialias: int = 0, axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0, extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
) -> Tensor:  # fmt: skip
    if g.source.opset < 11:
        return upsample(g, x, roi, mode=mode)
    require(coordinate_transformation_mode in _COORDINATES, f"it uses {coordinate_transformation_mode}")
    resized = [axis_of(x, axis) for axis in axes or range(x.ndim)]
    lengths = np.array([x.shape[axis] for axis in resized], np.float32)
    given = scales if scales is not None and scales.size else sizes
    fits(given is not None and given.size == len(resized), "it needs one scale or size for each axis")
    if scales is not None and given is scales:
        factors = constant(scales).astype(np.float32)
        wanted = (factors * lengths).astype(int).tolist()
    else:
        wanted = integers(sizes)
        factors = np.array(wanted, np.float32) / lengths
        if keep_aspect_ratio_policy != "stretch":
            factors[:] = factors.min() if keep_aspect_ratio_policy == "not_larger" else factors.max()
            wanted = np.floor(factors * lengths + 0.5).astype(int).tolist()
    options = (cubic_coeff_a, bool(exclude_outside), bool(antialias))
    method = _Method(mode, coordinate_transformation_mode, nearest_mode, *options)
    return _resample(g, g.tensor(x), method, list(zip(resized, wanted, factors, strict=True)))


def upsample(
    g: Builder, x: Argument, scales_input: Argument | None = None, *, mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Tensor:  # fmt: skip
    factors = np.array(scales if scales_input is None else constant(scales_input), np.float32)
    fits(factors.shape == (x.ndim,), "it needs one scale for each axis")
    targets = [(axis, int(factor * np.float32(x.shape[axis])), factor) for axis, factor in enumerate(factors)]
    return _resample(g, g.tensor(x), _Method(mode, "asymmetric", "old"), targets)


def _resample(
    g: Builder, x: Tensor, method: _Method, targets: Sequence[tuple[int, int, np.float32]]
) -> Tensor:
    """Resamples two axes at a time while that takes four loads at most, and else one."""
    require(method.mode in ("nearest", "linear", "cubic"), f"its mode is {method.mode}")
    require(all(size > 0 for _, size, _ in targets), "its output is empty")
    if all(size == x.shape[axis] for axis, size, _ in targets):
        return x
    if method.mode == "linear" and x.dtype.kind in "iu" and x.dtype.itemsize == 1:
        y = _resample(g, g.map("float32(x)", FLOAT32, x=x), method, targets)
        return g.map(f"{x.dtype.name}(y)", x.dtype, y=y)
    x = x if method.mode == "nearest" else g.floats(x)
    tables = [
        (axis, *method.taps(x.shape[axis], size, scale))
        for axis, size, scale in targets
        if scale != 1 or size != x.shape[axis]
    ]
    taps = max(len(index) for _, index, _ in tables)
    require(taps <= _MAX_TAPS, f"each output has over {_MAX_TAPS} sources along an axis")
    source, together = x, 2 if taps <= 2 else 1
    # Channels that no wide load covers are class scores as a rule. One axis at a time, a row of them takes
    # its indices once, where each element would take its own.
    is_enlarged = all(index.shape[1] >= 4 * x.shape[axis] for axis, index, _ in tables)
    if (
        taps == 2
        and x.ndim == 4
        and x.shape[1] % VECTOR
        and is_enlarged
        and x.size >= _MIN_SEPARATED_ELEMENTS
    ):
        x, tables, together = g.row_major(x), tables[::-1], 1
    for first in range(0, len(tables), together):
        part, named, terms = tables[first : first + together], {}, []
        for chosen in itertools.product(*(range(len(index)) for _, index, _ in part)):
            tags = [f"{axis}_{tap}" for (axis, _, _), tap in zip(part, chosen, strict=True)]
            for tag, tap, (axis, index, weight) in zip(tags, chosen, part, strict=True):
                named[f"i{tag}"] = along(x, axis, index[tap])
                named |= {f"w{tag}": along(x, axis, weight[tap])} if taps > 1 else {}
            factors = "".join(f" * w{tag}" for tag in tags if taps > 1)
            terms.append(f"fetch(x, {', '.join(f'i{tag}' for tag in tags)}){factors}")
        x = g.fetch(x, [axis for axis, _, _ in part], " + ".join(terms), **named)
    x.buffer.quantization = source.buffer.quantization if method.mode == "nearest" else None
    doubled = [a for a, index, _ in tables if np.array_equal(index, [np.arange(2 * source.shape[a]) // 2])]
    if x.ndim == 4 and len(tables) == 2 and sorted(doubled) == [2, 3]:
        g.doubled[x] = source
    return x
