"""The probe: a run on ONNX Runtime at load, which finds a shape that the model takes, its outputs there,
and whether its rows are independent."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpu.errors import InputError, ModelError
from gpu.graph.host import HostModel
from gpu.graph.ir import InputShapes, format_shapes
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from gpu.graph.tensors import Array, Dims

Tensors = Mapping[str, Array]

# Dynamic axes get the first of these that the model takes. The last is a second of audio.
PROBE_LENGTHS = (224, 256, 48, 32, 64, 128, 512, 16000)
_MAX_PROBED_ELEMENTS = 1 << 22
# A row alone and in a batch may go through different sums.
_ROW_TOLERANCE = {2: 2e-3, 4: 1e-4, 8: 1e-4}
# In a quantised model, one value that then rounds the other way moves the results by 1% or so.
_QUANTIZED_ROW_TOLERANCE = 0.1


@dataclass(frozen=True)
class Probe:
    """An input and ONNX Runtime's outputs for it. If `mergeable`, the first axis of every input and output
    is a batch of independent rows."""

    inputs: Tensors
    outputs: Tensors
    is_users: bool
    mergeable: bool

    @property
    def shapes(self) -> InputShapes:
        return tuple(array.shape for array in self.inputs.values())


def probe_model(
    model: HostModel, signature: Signature, named: Sequence[InputShapes] = (), sample: Tensors | None = None
) -> Probe | None:
    """Runs a model on the sample, or on noise of the first named shape or else of a guessed one. Returns
    None if no guess fits."""
    specs = signature.inputs
    if sample is not None:
        candidates: Iterator[Tensors] = iter([{spec.name: sample[spec.name] for spec in specs}])
    else:
        candidates = (_noise(specs, shapes, 0) for shapes in named[:1] or _guesses(specs))
    for inputs in candidates:
        try:
            outputs = model.run(inputs)
        except InputError as error:
            if sample is None and not named:
                continue
            shapes = format_shapes(array.shape for array in inputs.values())
            raise ModelError(f"it cannot take {shapes}: {error}") from error
        return Probe(inputs, outputs, sample is not None, _rows_are_independent(model, specs, inputs))
    return None


def probe_shapes(model: HostModel, signature: Signature, named: Sequence[InputShapes]) -> list[Probe]:
    """A probe on noise for each of these shapes at which the model takes noise."""
    probes = []
    for inputs in (_noise(signature.inputs, shapes, 0) for shapes in named):
        with suppress(InputError):
            probes.append(Probe(inputs, model.run(inputs), is_users=False, mergeable=False))
    return probes


def distance(actual: Array, expected: Array, least_size: float = 0) -> float:
    """The relative L2 error of floats, and the share of other elements that differ.

    Floats count as having a root mean square of `least_size`, if theirs is less.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    wanted = expected[finite].astype(np.float64)
    error, norm = (math.sqrt(np.square(values).sum()) for values in (actual[finite] - wanted, wanted))
    return math.inf if math.isnan(error) else error / (max(norm, least_size * math.sqrt(wanted.size)) or 1)


def _guesses(specs: Sequence[TensorSpec]) -> Iterator[InputShapes]:
    if any(spec.dims is None for spec in specs):
        return
    every = (
        tuple(_guess(spec.dims or (), rows, n) for spec in specs) for rows in (1, 2) for n in PROBE_LENGTHS
    )
    for index, shapes in enumerate(dict.fromkeys(every)):
        if index == 0 or all(math.prod(dims) <= _MAX_PROBED_ELEMENTS for dims in shapes):
            yield shapes


def _guess(dims: Dims, rows: int, length: int) -> Dims:
    """Fills in the dynamic axes. An image that does not say how many channels it has gets three."""
    fillers = [rows, 3 if len(dims) == 4 and dims[3] not in (1, 3) else length, *[length] * len(dims)]
    return tuple(filler if size == DYNAMIC else size for size, filler in zip(dims, fillers, strict=False))


def _noise(specs: Sequence[TensorSpec], shapes: InputShapes, seed: int) -> dict[str, Array]:
    """Random inputs from 0 to 1, which every way of scaling allows. A higher seed gives smaller values."""
    generator, inputs = np.random.default_rng(seed), {}
    for spec, dims in zip(specs, shapes, strict=True):
        values = np.asarray(generator.random(dims, np.float32) / (1 + seed * seed))
        if spec.dtype == "object":
            values = values.astype(str)
        elif not spec.dtype.startswith("float"):
            values = np.asarray(values * 256 if spec.dtype == "uint8" else values > 0.25)
        inputs[spec.name] = values.astype(spec.dtype)
    return inputs


def _rows_are_independent(model: HostModel, specs: Sequence[TensorSpec], inputs: Tensors) -> bool:
    """Whether three unlike rows give together what each gives alone. Three equal outputs show nothing."""
    if not specs or not all(spec.dims and spec.dims[0] == DYNAMIC for spec in specs):
        return False
    if len({len(array) for array in inputs.values()}) > 1:
        return False
    first = {name: array[:1] for name, array in inputs.items()}
    rows = [_noise(specs, tuple(array.shape for array in first.values()), seed) for seed in (1, 2)]
    rows.insert(1, first)
    try:
        together = model.run({name: np.concatenate([row[name] for row in rows]) for name in inputs})
        if not all(array.shape[:1] == (len(rows),) for array in together.values()):
            return False
        alone = [model.run(row) for row in rows]
        if not _rows_match(together, alone) and not (
            model.is_quantized
            and _rows_match(together, alone, _QUANTIZED_ROW_TOLERANCE)
            and _rows_match(together, _among_copies(model, rows))
        ):
            return False
    except InputError:
        return False
    return any(distance(array[1:], array[:-1]) > 0 for array in together.values())


def _among_copies(model: HostModel, rows: Sequence[Tensors]) -> list[Tensors]:
    """Each row's outputs at its own place in a batch of its copies, where its sums go in the same order."""
    batches = ({name: np.concatenate([x] * len(rows)) for name, x in row.items()} for row in rows)
    return [{name: y[i : i + 1] for name, y in model.run(batch).items()} for i, batch in enumerate(batches)]


def _rows_match(together: Tensors, apart: Sequence[Tensors], tolerance: float = 0) -> bool:
    return all(
        distance(y[i : i + 1], outputs[name])
        <= (tolerance or (_ROW_TOLERANCE[y.itemsize] if y.dtype.kind == "f" else 0))
        for name, y in together.items()
        for i, outputs in enumerate(apart)
    )
