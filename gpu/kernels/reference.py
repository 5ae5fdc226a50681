"""The NumPy reference for a convolution problem, in float64, in which the sums of 8-bit products
are exact. It shares no code with the kernels."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpu.graph.ir import Activation, Window, as_formula
from gpu.graph.tensors import Array
from gpu.kernels.fusions import (
    STEM_POOL,
    Chained,
    Gate,
    InputFormula,
    InputMean,
    Int8Stem,
    Interleave,
    OutputMean,
    PlanarInput,
    QuantizedShortcut,
    Shortcut,
    Stem,
)
from gpu.kernels.precision import DTYPES, Math
from gpu.kernels.problems import ConvProblem, Operand

BATCHED_INPUTS = ("x", "residual", "shortcut_x", "gate")
OUTPUTS = ("y", "chained_y", "mean_y")
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "relu": lambda x: np.maximum(x, 0),
    "leaky": lambda x, slope: np.where(x < 0, x * slope, x),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "same": lambda x: x,
    "saturate": lambda x: np.clip(np.rint(x), -128, 127),
}


def random_operands(problem: ConvProblem, images: int) -> dict[str, Array]:
    """Random weights, and inputs for `images` images: exact in their types, and giving outputs near 1."""
    generator, arrays, stem = np.random.default_rng(0), {}, problem.fusion(Stem)
    for role, operand in problem.operands().items():
        if role in OUTPUTS:
            continue
        dims = (images, *operand.dims[1:]) if role in BATCHED_INPUTS else operand.dims
        if is_quantized(problem):
            arrays[role] = _whole_numbers(problem, role, operand._replace(dims=dims), generator)
            continue
        values = generator.random(dims, np.float32) * np.float32(3.5) - np.float32(1.75)
        if role.endswith("w"):
            filters = dims[1] if stem else dims[-1] if problem.is_depthwise else dims[0]
            values /= np.float32(np.sqrt(operand.size / filters))
        arrays[role] = problem.math.round_weights(values).astype(DTYPES[operand.dtype], copy=False)
    if stem:
        arrays["w"][..., 0] = arrays["w"][:, :, stem.channels :] = 0
    if problem.has(Int8Stem):
        arrays["w"][:, 0] = arrays["w"][:, :, 0] = 0
    return arrays


def is_quantized(problem: ConvProblem) -> bool:
    """Whether it rounds anything to whole numbers."""
    steps = as_formula(problem.activation, problem.residual).steps
    return "int8" in problem.types or any(step[0] == "saturate" for step in steps)


def _whole_numbers(
    problem: ConvProblem, role: str, operand: Operand, generator: np.random.Generator
) -> Array:
    """An operand of small whole numbers times a power of two, so that no sum is rounded in any arithmetic.
    The sums are then near 30."""
    filters = problem.operands().get(role.removesuffix("scale").removesuffix("w") + "w")
    depth = problem.depth if role in ("w", "scale") or not filters else filters.dims[-1]
    shrink, is_int8 = 2.0 ** -round(math.log2(depth) / 2), problem.math is Math.INT8
    values: Array
    if role.endswith("scale"):
        values = generator.integers(1, 3, operand.dims) * (shrink / 256 if is_int8 else 1)
    elif role == "padding":
        values = np.full(operand.dims, -77)
    elif operand.dtype == "int8" or (is_int8 and role in ("x", "w")):
        values = generator.integers(-128, 128, operand.dims, np.int16)
    else:
        values = generator.integers(-8, 9, operand.dims, np.int16) * (shrink if role.endswith("w") else 1)
    return np.asarray(values, DTYPES[operand.dtype])


def expected_outputs(problem: ConvProblem, operands: Mapping[str, Array]) -> dict[str, Array]:
    given = {role: array.astype(np.float64) for role, array in operands.items()}
    x, w = given["x"], given["w"]
    if stem := problem.fusion(Stem):
        x, w = x.transpose(0, 2, 3, 1), w[:, :, : stem.channels, 1:].transpose(1, 0, 3, 2)
    elif planar := problem.fusion(PlanarInput):
        x, w = x.transpose(0, 2, 3, 1), w[..., : planar.channels]
    elif problem.has(Int8Stem):
        w = w[:, 1:, 1:]
    padding = float(given["padding"][0]) if "padding" in given else 0
    if prologue := problem.fusion(InputFormula):
        x = _stored(_activate(x, prologue.formula, None, *given.get("x_vectors", ())), problem.types.x)
        if problem.fusion(PlanarInput):
            padding = float(_stored(_activate(np.zeros(()), prologue.formula, None), problem.types.x))
    if "w_zero" in given:
        w = w - given["w_zero"][:, None, None, None]
    if problem.has(Gate):
        x = x * given["gate"]
    if problem.has(InputMean):
        x = x.mean((1, 2), keepdims=True)
    if problem.is_depthwise:
        y = np.asarray(sum(patch * w[tap] for tap, patch in _taps(x, problem.window, padding)))
    else:
        groups = zip(np.split(x, problem.groups, 3), np.split(w, problem.groups), strict=True)
        y = np.concatenate([_convolve(*group, problem.window, padding) for group in groups], 3)
    y = y * given.get("scale", 1) + given["bias"]
    if shortcut := problem.fusion(Shortcut):
        window = Window(stride=(shortcut.stride,) * 2)
        added = _convolve(given["shortcut_x"], given["shortcut_w"], window)
        added = added * given.get("shortcut_scale", 1) + given["shortcut_bias"]
        if isinstance(shortcut, QuantizedShortcut):
            given["residual"] = _stored(added, "int8") if shortcut.is_rounded else added
        else:
            y += added
    vectors = list(given.get("vectors", ()))
    if interleave := problem.fusion(Interleave):
        y, *vectors = (_interleaved(np.broadcast_to(each, y.shape), interleave) for each in (y, *vectors))
    y = _stored(_activate(y, problem.activation, given.get("residual"), *vectors), problem.types.y)
    if stem or problem.has(Int8Stem):
        y = np.max([patch for _, patch in _taps(y, STEM_POOL.window, -np.inf)], axis=0)
    if problem.has(OutputMean):
        return {"y": y, "mean_y": y.mean((1, 2), keepdims=True)}
    if not (chained := problem.fusion(Chained)):
        return {"y": y}
    sums = _convolve(y, given["chained_w"], Window()) * given.get("chained_scale", 1) + given["chained_bias"]
    return {"y": y, "chained_y": _stored(_activate(sums, chained.activation, None), problem.types.y)}


def _stored(values: Array, dtype: str) -> Array:
    return _FUNCTIONS["saturate"](values) if dtype == "int8" else values


def _interleaved(y: Array, interleave: Interleave) -> Array:
    (n, h, w, _), (down, across, top, left) = y.shape, interleave.phases
    whole = y.reshape(n, h, w, down, across, -1).swapaxes(2, 3).reshape(n, h * down, w * across, -1)
    return whole[:, top : top + interleave.height, left : left + interleave.width]


def _convolve(x: Array, w: Array, window: Window, padding: float = 0) -> Array:
    products = (
        np.tensordot(patch, w[:, row, column], (3, 1)) for (row, column), patch in _taps(x, window, padding)
    )
    total = next(products)
    for product in products:
        total += product
    return total


def _taps(x: Array, window: Window, padding: float) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap, the input element that it meets at every output position."""
    pads = list(zip(window.pad_before, window.pad_after, strict=True))
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=padding)
    views = sliding_window_view(sliding_window_view(padded, window.reach(0), 1), window.reach(1), 2)
    views = views[
        :, :: window.stride[0], :: window.stride[1], :, :: window.dilation[0], :: window.dilation[1]
    ]
    for row, column in np.ndindex(window.size):
        yield (row, column), views[..., row, column]


def _activate(sums: Array, activation: Activation, residual: Array | None, *vectors: Array) -> Array:
    formula = as_formula(activation, residual is not None)
    values = [sums, *([] if residual is None else [residual]), *vectors, *formula.numbers]
    with np.errstate(all="ignore"):
        for function, *arguments in formula.steps:
            values.append(_FUNCTIONS[function](*(values[index] for index in arguments)))
    return np.asarray(values[-1])
