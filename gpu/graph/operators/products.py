"""Matrix products."""

import math
from collections.abc import Mapping

import numpy as np

from gpu.graph import ir
from gpu.graph.builder import FLOATS, Argument, Builder, broadcast, fits, require
from gpu.graph.operators.convolution import convolve, misfit
from gpu.graph.tensors import CHANNELS_LAST, Tensor

# An Einsum's operand, and a letter for each of its axes.
_Term = tuple[Argument, str]


def gemm(
    g: Builder, a: Argument, b: Argument, c: Argument | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,  # noqa: N803
) -> Tensor:  # fmt: skip
    fits(a.ndim == b.ndim == 2, "its inputs are no matrices")
    y = matmul(g, flipped(a) if transA else a, flipped(b) if transB else b)
    y = y if alpha == 1 else g.map("y * alpha", y=y, alpha=alpha)
    return y if c is None else g.map("y + c" if beta == 1 else "y + c * beta", y=y, c=c, beta=beta)


def matmul(g: Builder, a: Argument, b: Argument) -> Tensor:
    """MatMul. By a constant matrix, it is a 1×1 convolution with a pixel for each row."""
    left = g.floats(a)
    fits(a.ndim and b.ndim and a.shape[-1] == b.shape[max(0, b.ndim - 2)], misfit(a, b))
    if not isinstance(b, Tensor) and b.ndim == 2:
        images = a.shape[0] if a.ndim > 1 else 1
        image = g.reshape(left, (images, 1, a.size // images // len(b), len(b))).transposed((0, 3, 1, 2))
        y = convolve(g, image, b.T[:, :, None, None], ir.Window(), np.zeros(b.shape[1]), 1)
        return g.reshape(y.transposed(CHANNELS_LAST), (*a.shape[:-1], b.shape[1]))
    left = left if a.ndim > 1 else g.reshape(a, (1, a.size))
    right = g.floats(b) if b.ndim > 1 else g.reshape(b, (b.size, 1))
    batch = broadcast(left.shape[:-2], right.shape[:-2])
    y = g.new((*batch, left.shape[-2], right.shape[-1]), a.dtype)
    reads = {"a": left.expanded(batch + left.shape[-2:]), "b": right.expanded(batch + right.shape[-2:])}
    g.emit(ir.MatMul(), reads, {"y": y})
    return g.reshape(y, batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ()))


def einsum(g: Builder, *operands: Argument, equation: str) -> Tensor:
    """Einsum, as a matrix product for each operand after the first."""
    require(operands[0].dtype in FLOATS, f"its input is {operands[0].dtype}")
    terms, output = _terms(equation, operands)
    lengths: dict[str, int] = {}
    for x, letters in terms:
        for letter, length in zip(letters, x.shape, strict=True):
            [lengths[letter]] = broadcast((lengths.get(letter, 1),), (length,))
    fits(set(output) <= lengths.keys(), f"{equation!r} names an axis that no input has")
    terms = [_with_distinct_axes(g, *term) for term in terms]
    result = terms[0]
    for index, term in enumerate(terms[1:], 2):
        needed = output + "".join(letters for _, letters in terms[index:])
        result = _contracted(
            g, _summed(g, result, needed + term[1]), _summed(g, term, needed + result[1]), needed, lengths
        )
    y, letters = _summed(g, result, output)
    ordered = g.tensor(y).transposed([letters.index(letter) for letter in output if letter in letters])
    return g.reshape(ordered, [lengths[letter] for letter in output])


def flipped(x: Argument) -> Argument:
    """x with its last two axes exchanged."""
    return x.transposed((*range(x.ndim - 2), -1, -2)) if isinstance(x, Tensor) else x.swapaxes(-1, -2)


def _terms(equation: str, operands: tuple[Argument, ...]) -> tuple[list[_Term], str]:
    """An equation's terms and its output. Axes under an ellipsis get digits and the like as letters."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    fits(inputs.count(",") + 1 == len(operands), f"{equation!r} does not have {len(operands)} inputs")
    terms, ellipsis = [], ""
    for x, text in zip(operands, inputs.split(","), strict=True):
        own = "".join(chr(ord("0") + i) for i in reversed(range(x.ndim - len(text.replace("...", "")))))
        terms.append((x, text.replace("...", own)))
        fits(len(terms[-1][1]) == x.ndim, f"{text!r} does not fit {list(x.shape)}")
        ellipsis = max(ellipsis, own, key=len)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return terms, output.replace("...", ellipsis)


def _with_distinct_axes(g: Builder, x: Argument, letters: str) -> _Term:
    """A term without its axes of length 1, and with only the diagonal of those that share a letter."""
    lengths = {letter: length for letter, length in zip(letters, x.shape, strict=True) if length > 1}
    shape = list(lengths.values())
    if math.prod(shape) == x.size:
        return g.rearranged(x, shape, range(len(shape)), shape), "".join(lengths)
    source = g.tensor(x)
    strides = [sum(s for own, s in zip(letters, source.strides, strict=True) if own == c) for c in lengths]
    # A copy, since the passes take it that each stride runs along one axis.
    return g.row_major(source.viewed(shape, strides)), "".join(lengths)


def _summed(g: Builder, term: _Term, needed: str) -> _Term:
    x, letters = term
    if not (axes := [axis for axis, letter in enumerate(letters) if letter not in needed]):
        return term
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    y = g.reshape(g.reduce("sum", g.tensor(x), axes), [x.shape[axis] for axis in kept])
    return y, "".join(letters[axis] for axis in kept)


def _contracted(g: Builder, left: _Term, right: _Term, needed: str, lengths: Mapping[str, int]) -> _Term:
    if not isinstance(left[0], Tensor):
        left, right = right, left
    batch = [c for c in left[1] if c in right[1] and c in needed]
    depth = [c for c in left[1] if c in right[1] and c not in needed]
    rows, columns = [c for c in left[1] if c not in right[1]], [c for c in right[1] if c not in left[1]]

    def as_matrices(term: _Term, first: list[str], second: list[str]) -> Argument:
        x, letters = term
        shape = [
            *(lengths[c] for c in batch),
            *(math.prod(lengths[c] for c in part) for part in (first, second)),
        ]
        return g.rearranged(x, x.shape, [letters.index(c) for c in batch + first + second], shape)

    a, b = as_matrices(left, rows, depth), as_matrices(right, depth, columns)
    letters = "".join(batch + rows + columns)
    y = matmul(g, a, b) if depth else g.map("a * b", a=g.tensor(a), b=b)
    return g.reshape(y, [lengths[c] for c in letters]), letters
