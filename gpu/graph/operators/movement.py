"""Operators that only rearrange elements. Most give a view, and cost nothing."""

import itertools
import math

import numpy as np

from gpu.graph.builder import (
    Argument,
    Builder,
    Ints,
    along,
    axis_of,
    broadcast,
    constant,
    fits,
    integers,
    require,
)
from gpu.graph.tensors import Array, Tensor


def reshape(g: Builder, x: Argument, shape: Argument, *, allowzero: int = 0) -> Tensor:
    wanted = integers(shape)
    if not allowzero:
        wanted = [x.shape[i] if size == 0 and i < x.ndim else size for i, size in enumerate(wanted)]
    rest = x.size // max(1, -math.prod(wanted))
    return g.reshape(x, [rest if size == -1 else size for size in wanted])


def flatten(g: Builder, x: Argument, *, axis: int = 1) -> Tensor:
    return g.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(g: Builder, x: Argument, axes_input: Argument | None = None, *, axes: Ints = ()) -> Tensor:
    dropped = {axis_of(x, axis) for axis in integers(axes_input, axes)}
    return g.reshape(x, [n for axis, n in enumerate(x.shape) if (axis not in dropped if dropped else n != 1)])


def unsqueeze(g: Builder, x: Argument, axes_input: Argument | None = None, *, axes: Ints = ()) -> Tensor:
    added, shape = integers(axes_input, axes), list(x.shape)
    for axis in sorted(axis_of(x, axis, len(added)) for axis in added):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


def transpose(g: Builder, x: Argument, *, perm: Ints = ()) -> Tensor:
    fits(not perm or sorted(perm) == list(range(x.ndim)), f"{list(perm)} does not order {x.ndim} axes")
    return g.tensor(x).transposed(perm or range(x.ndim)[::-1])


def expand(g: Builder, x: Argument, shape: Argument) -> Tensor:
    target = broadcast(x.shape, tuple(integers(shape)))
    require(0 not in target, "its output is empty")
    return g.tensor(x).expanded(target)


def tile(g: Builder, x: Argument, repeats: Argument) -> Tensor:
    counts = integers(repeats)
    fits(len(counts) == x.ndim, "it needs one count for each axis")
    require(0 not in counts, "its output is empty")
    return g.tiled(g.tensor(x), counts)


def slice_(
    g: Builder, x: Argument, starts_input: Argument | None = None, ends_input: Argument | None = None,
    axes_input: Argument | None = None, steps: Argument | None = None, *,
    starts: Ints = (), ends: Ints = (), axes: Ints = (),
) -> Argument:  # fmt: skip
    y, firsts, lasts = g.tensor(x), integers(starts_input, starts), integers(ends_input, ends)
    sliced, strides = integers(axes_input, axes) or range(len(firsts)), integers(steps, [1] * len(firsts))
    fits(
        len(firsts) == len(lasts) == len(sliced) == len(strides) and all(strides), "its bounds are not valid"
    )
    for axis, first, last, step in zip(sliced, firsts, lasts, strides, strict=True):
        length = x.shape[axis_of(x, axis)]
        y = y.sliced(axis_of(x, axis), range(length)[max(first, -length) : last : step])
    return _unless_empty(y)


def split(
    g: Builder, x: Argument, split_input: Argument | None = None, *, axis: int = 0, split: Ints = (),
    num_outputs: int = 0,
) -> list[Argument]:  # fmt: skip
    axis = axis_of(x, axis)
    length, each = x.shape[axis], -(-x.shape[axis] // g.source.outputs)
    sizes = integers(split_input, split) or [each] * (g.source.outputs - 1) + [
        length - each * (g.source.outputs - 1)
    ]
    even = split_input is not None or split or num_outputs or length % g.source.outputs == 0
    fits(even and sum(sizes) == length and min(sizes) >= 0, f"a length of {length} cannot be split so")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_unless_empty(g.tensor(x).sliced(axis, range(*bound))) for bound in bounds]


def concat(g: Builder, *operands: Argument, axis: int) -> Tensor:
    """Concat. Each part is a copy, which a pass removes where the part's producer can write in place."""
    given = [g.tensor(operand) for operand in operands if operand.size]
    axis = axis_of(given[0], axis)
    if len(given) == 1:
        return given[0]
    rest = {(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in given}
    fits(
        len(rest) == 1,
        f"{' and '.join(str(list(x.shape)) for x in given)} cannot be joined along axis {axis}",
    )
    first, *others = _with_earlier_joins(g, given, axis)
    parts = [first]
    for x in others:
        joined = _rejoined(parts[-1], x, axis)
        parts[-1:] = [joined] if joined else [parts[-1], x]
    lead = max(parts, key=lambda x: (x.buffer.values is None, x.size))
    shape = (*lead.shape[:axis], sum(x.shape[axis] for x in parts), *lead.shape[axis + 1 :])
    y, start = g.new(shape, lead.dtype, lead.order), 0
    for x in parts:
        g.copy(x, y.sliced(axis, range(start, start := start + x.shape[axis])))
    g.joined[axis, given[0]] = given, y
    if len(others) + 1 == len(given):
        g.concatenated[y] = given, axis
    if len({x.buffer.quantization for x in given}) == 1:
        y.buffer.quantization = lead.buffer.quantization
    return y


def _with_earlier_joins(g: Builder, parts: list[Tensor], axis: int) -> list[Tensor]:
    """The parts, with an earlier Concat's result in place of its own. A dense block's Concats then nest, and
    can all be slices of the last."""
    found, start = [], 0
    while start < len(parts):
        own, y = g.joined.get((axis, parts[start]), ([], None))
        if not y or parts[start : start + len(own)] != own:
            own, y = [parts[start]], parts[start]
        found.append(y)
        start += len(own)
    return found


def pad(
    g: Builder, x: Argument, pads_input: Argument | None = None, fill: Argument | None = None,
    axes: Argument | None = None, *, mode: str = "constant", pads: Ints = (), value: float = 0.0,
) -> Tensor:  # fmt: skip
    require(
        mode in ("constant", "reflect", "edge", "wrap") and x.dtype != np.float64,
        f"it pads {x.dtype} by {mode}",
    )
    amounts, padded = integers(pads_input, pads), [axis_of(x, a) for a in integers(axes, range(x.ndim))]
    fits(len(amounts) == 2 * len(padded), "it needs two pads for each axis")
    filler = np.full((), value if fill is None or not fill.size else constant(fill).item(), x.dtype)
    y = source = g.tensor(x)
    every, tables = [0] * (2 * x.ndim), {}
    for axis, before, after in zip(padded, amounts, amounts[len(padded) :], strict=False):
        every[axis], every[x.ndim + axis] = before, after
        kept = range(x.shape[axis])[max(0, -before) : max(0, x.shape[axis] + min(0, after))]
        require(kept, "it crops an axis away")
        y, widths = y.sliced(axis, kept), (max(0, before), max(0, after))
        if any(widths):
            options = {"constant_values": -1} if mode == "constant" else {}
            index = np.pad(np.arange(len(kept), dtype=np.int32), widths, mode, **options)  # type: ignore[call-overload]
            tables[axis] = along(y, axis, index)
    for first in range(0, len(tables), 2):
        y = _pad_axes(
            g, y, dict(list(tables.items())[first : first + 2]), filler if mode == "constant" else None
        )
    if mode == "constant" and filler == 0 and min(every) >= 0 and not any(every[:2] + every[x.ndim :][:2]):
        g.zero_padded[y] = source, every
    return y


def depth_to_space(g: Builder, x: Argument, *, blocksize: int, mode: str = "DCR") -> Tensor:
    fits(x.ndim == 4, "its input is no image")
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        parts = g.reshape(x, (n, b, b, c // b**2, h, w)).transposed((0, 3, 4, 1, 5, 2))
    else:
        parts = g.reshape(x, (n, c // b**2, b, b, h, w)).transposed((0, 1, 4, 2, 5, 3))
    return g.regrouped(parts, (n, c // b**2, h * b, w * b), g.tensor(x).order)


def space_to_depth(g: Builder, x: Argument, *, blocksize: int, mode: str = "DCR") -> Tensor:
    fits(x.ndim == 4, "its input is no image")
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    parts = g.reshape(x, (n, c, h // b, b, w // b, b)).transposed(order)
    return g.regrouped(parts, (n, c * b**2, h // b, w // b), g.tensor(x).order)


def _pad_axes(g: Builder, x: Tensor, tables: dict[int, Array], filler: Array | None) -> Tensor:
    """Pads one or two axes by tables of source indices, in which -1 stands for the filler."""
    indices = {name: np.maximum(table, 0) for name, table in zip("ij", tables.values(), strict=False)}
    text = f"fetch(x, {', '.join(indices)})"
    if filler is None:
        return g.fetch(x, list(tables), text, **indices)
    inside = {f"has_{name}": table >= 0 for name, table in zip("ij", tables.values(), strict=False)}
    text = f"where({' & '.join(inside)}, {text}, filler)"
    return g.fetch(x, list(tables), text, **indices, **inside, filler=filler)


def _rejoined(a: Tensor, b: Tensor, axis: int) -> Tensor | None:
    """The two as one view, if they are neighbouring parts of a Split."""
    if a.buffer is not b.buffer or a.strides != b.strides or not a.strides[axis]:
        return None
    if b.offset != a.offset + a.shape[axis] * a.strides[axis]:
        return None
    return a.sliced(axis, range(a.shape[axis] + b.shape[axis]))


def _unless_empty(x: Tensor) -> Argument:
    return x if x.size else np.empty(x.shape, x.dtype)
