"""Operators that read or write at indices, and CumSum.

A computed index that is out of bounds reads NaN, or 0 from integers, and writes nothing.
"""

import math
from collections.abc import Sequence

import numpy as np

from gpu.graph import ir
from gpu.graph.builder import (
    INT32,
    Argument,
    Builder,
    along,
    axis_of,
    broadcast,
    fits,
    integers,
    positions,
    require,
)
from gpu.graph.operators.selection import sort
from gpu.graph.tensors import Array, Dims, Tensor, without_repeats
from gpu.graph.values import StackedIndices


def gather(g: Builder, x: Argument, indices: Argument, *, axis: int = 0) -> Tensor:
    axis, source = axis_of(x, axis), g.tensor(x)
    wanted = _checked(g, indices, x.shape[axis])
    if isinstance(wanted, Tensor):
        return _take(g, source, axis, [wanted], 0)
    flat = wanted.ravel()
    step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if step and (np.diff(flat) == step).all():
        y = source.sliced(axis, range(int(flat[0]), int(flat[-1]) + step, step))
    else:
        y = g.fetch(source, [axis], "fetch(x, i)", i=along(source, axis, flat))
    return g.reshape(y, x.shape[:axis] + wanted.shape + x.shape[axis + 1 :])


def gather_elements(g: Builder, x: Argument, indices: Argument, *, axis: int = 0) -> Tensor:
    axis, source = axis_of(x, axis), g.tensor(x)
    _require_within(x, indices, axis)
    for other, length in enumerate(indices.shape):
        source = source if other == axis else source.sliced(other, range(length))
    return g.fetch(source, [axis], "take(x, i)", i=_checked(g, indices, x.shape[axis]))


def gather_nd(g: Builder, x: Argument, indices: Argument, *, batch_dims: int = 0) -> Tensor:
    fits(x.shape[:batch_dims] == indices.shape[:-1][:batch_dims], "its indices do not fit its batch axes")
    return _take(g, g.tensor(x), batch_dims, _components(g, indices, x.shape[batch_dims:]), batch_dims)


def scatter_elements(
    g: Builder, x: Argument, indices: Argument, updates: Argument, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = axis_of(x, axis)
    _require_within(x, indices, axis)
    components: list[Argument] = [
        positions(length).reshape([n if other == own else 1 for other, n in enumerate(indices.shape)])
        for own, length in enumerate(indices.shape)
    ]
    components[axis] = _checked(g, indices, x.shape[axis])
    return _scatter(g, g.tensor(x), components, updates, reduction)


def scatter_nd(
    g: Builder, x: Argument, indices: Argument | StackedIndices, updates: Argument, *, reduction: str = "none"
) -> Tensor:
    if isinstance(indices, StackedIndices):
        fits(len(indices.parts) <= x.ndim, "it has more indices than axes")
        parts = [
            _checked(g, part[..., 0], length) for part, length in zip(indices.parts, x.shape, strict=False)
        ]
        return _scatter(g, g.tensor(x), parts, updates, reduction)
    return _scatter(g, g.tensor(x), _components(g, indices, x.shape), updates, reduction)


def cumsum(g: Builder, x: Argument, axis_input: Argument, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    require(x.dtype != np.float64, "its input is float64")
    axis = axis_of(x, integers(axis_input)[0])
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    y = g.new(shape, x.dtype)
    g.emit(
        ir.CumSum(bool(exclusive), bool(reverse)), {"x": g.reshape(g.row_major(g.tensor(x)), shape)}, {"y": y}
    )
    return g.reshape(y, x.shape)


def _checked(g: Builder, indices: Argument, length: int) -> Argument:
    """Indices into an axis. Constant ones are checked now, and come back counted from its start."""
    if isinstance(indices, Tensor):
        g.check_indices(indices, length)
        return indices
    require(indices.size, "its indices are empty")
    short = without_repeats(indices, periods=False)
    fits(-length <= short.min() and short.max() < length, f"an index is outside a length of {length}")
    return np.broadcast_to(np.asarray(short % length, np.int32), indices.shape)


def _components(g: Builder, indices: Argument, lengths: Dims) -> list[Argument]:
    """The indices into each axis, from a tensor whose last axis lists them."""
    fits(indices.ndim and 0 < indices.shape[-1] <= len(lengths), "it has more indices than axes")
    *shape, count = indices.shape
    parts = (
        g.reshape(indices.sliced(len(shape), range(i, i + 1)), shape)
        if isinstance(indices, Tensor)
        else indices[..., i]
        for i in range(count)
    )
    return [_checked(g, part, length) for part, length in zip(parts, lengths, strict=False)]


def _require_within(x: Argument, indices: Argument, axis: int) -> None:
    pairs = enumerate(zip(indices.shape, x.shape, strict=False))
    is_within = x.ndim == indices.ndim and all(a == axis or n <= most for a, (n, most) in pairs)
    fits(is_within, f"indices of {list(indices.shape)} do not fit {list(x.shape)}")


def _take(g: Builder, x: Tensor, first: int, components: Sequence[Argument], shared: int) -> Tensor:
    """x with its axes from `first` on replaced by the indices' axes, of which `shared` are x's already."""
    shape, count = components[0].shape, len(components)
    added = len(shape) - shared
    source = g.reshape(x, (*x.shape[:first], *[1] * added, *x.shape[first:]))
    padded = (*shape, *[1] * (x.ndim - first))
    named = {f"i{n}": g.reshape(each, padded) for n, each in enumerate(components)}
    y = g.fetch(source, range(first + added, first + added + count), f"take(x, {', '.join(named)})", **named)
    return g.reshape(y, x.shape[:first] + shape[shared:] + x.shape[first + count :])


def _scatter(
    g: Builder, x: Tensor, components: Sequence[Argument], updates: Argument, reduction: str
) -> Tensor:
    """Applies updates at the places along x's first axes that the components, broadcast together, name."""
    require(x.dtype != np.float64, "its input is float64")
    lengths, rest = x.shape[: len(components)], x.shape[len(components) :]
    shape = broadcast(*(each.shape for each in components))
    fits(updates.shape == shape + rest, f"updates of {list(updates.shape)} do not fit its indices")
    rows, count, columns = math.prod(lengths), math.prod(shape), math.prod(rest)
    known = [each for each in components if not isinstance(each, Tensor)]
    if len(known) == len(components) and reduction == "none":
        if places := _as_grid(known, shape):
            return _overwrite(g, x, places, updates)
        flat = np.ravel_multi_index(np.broadcast_arrays(*known), lengths).ravel()
        return g.reshape(_overwrite(g, g.reshape(x, (rows, *rest)), [flat], updates), x.shape)
    row: Argument = np.zeros((), np.int32)
    text = "int32(where((0 <= row) & (-n <= i) & (i < n), row * n + where(i < 0, i + n, i), none))"
    for index, length in zip(components, lengths, strict=True):
        row = g.map(text, INT32, row=row, i=index, n=np.array(length), none=np.array(-1))
    keys, indices = sort(g, g.reshape(row, (1, count)), count)
    reads = {"keys": keys, "indices": indices, "x": g.reshape(g.row_major(x), (rows, columns))}
    reads["updates"] = g.reshape(g.row_major(g.tensor(updates)), (count, columns))
    y = g.new((rows, columns), x.dtype)
    g.emit(ir.Scatter(reduction), reads, {"y": y})
    return g.reshape(y, x.shape)


def _as_grid(components: Sequence[Array], shape: Dims) -> list[Array] | None:
    """The indices along each axis, if the places are all their combinations in order, as a slice's are."""
    short = [without_repeats(each, periods=False) for each in components]
    varying = [[axis for axis, length in enumerate(each.shape) if length > 1] for each in short]
    long_axes = [[axis] for axis, length in enumerate(shape) if length > 1]
    return [each.ravel() for each in short] if list(filter(None, varying)) == long_axes else None


def _overwrite(g: Builder, x: Tensor, places: Sequence[Array], updates: Argument) -> Tensor:
    """A scatter at a constant grid of places. Each element of x looks up its update in a table an axis."""
    source = g.reshape(updates, (*map(len, places), *x.shape[len(places) :]))
    tables = {}
    for axis, written in enumerate(places):
        if not np.array_equal(written, range(x.shape[axis])):
            table = np.full(x.shape[axis], -1, np.int32)
            table[written] = range(len(written))
            tables[axis] = along(x, axis, table)
    if not tables:
        return source
    named = {f"i{axis}": table for axis, table in tables.items()}
    is_written = " & ".join(f"(0 <= {name})" for name in named)
    text = f"where({is_written}, fetch(x, {', '.join(named)}), old)"
    return g.fetch(source, list(tables), text, old=x, **named)
