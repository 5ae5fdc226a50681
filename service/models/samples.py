"""The shapes and the sample input that a model's settings name, checked against what the model takes."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gpu.errors import ModelError
from gpu.graph.ir import InputShapes, format_shapes
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from gpu.graph.tensors import MAX_ELEMENTS, Array, Dims


def fit_shapes(shapes: InputShapes, signature: Signature) -> InputShapes:
    """Checks a --shape against the model's inputs, and adds the batch axis where it was left out."""
    specs = signature.inputs
    if len(shapes) != len(specs):
        names = ", ".join(spec.name for spec in specs)
        raise ModelError(
            f"the shape {format_shapes(shapes)} must have one part for each of its inputs: {names}"
        )
    if any(math.prod(dims) > MAX_ELEMENTS for dims in shapes):
        raise ModelError(f"the shape {format_shapes(shapes)} has over {MAX_ELEMENTS:,} elements")
    return tuple(_fit(dims, spec) for dims, spec in zip(shapes, specs, strict=True))


def is_tensor_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def read_tensors(path: Path, signature: Signature) -> dict[str, Array]:
    """Reads a sample: an .npy file for a model with one input, or an .npz file with each input by name."""
    arrays = _read_arrays(path, signature)
    return {spec.name: _as_input(arrays[spec.name], spec, path) for spec in signature.inputs}


def read_rows(path: Path, signature: Signature) -> list[Mapping[str, Array]]:
    """Reads a file of one sample, or of several along a first axis, as inputs of the smallest batch."""
    arrays, specs = _read_arrays(path, signature), signature.inputs
    dims, first = specs[0].dims or (), arrays[specs[0].name]
    if dims and first.ndim == len(dims) + 1 and _share_rows(arrays):
        parts = [{name: x[row] for name, x in arrays.items()} for row in range(len(first))]
    elif (
        dims
        and first.ndim == len(dims) > 1
        and len(first) % (step := max(1, dims[0])) == 0
        and _share_rows(arrays)
    ):
        parts = [
            {name: x[row : row + step] for name, x in arrays.items()} for row in range(0, len(first), step)
        ]
    else:
        parts = []
    return [
        {spec.name: _as_input(part[spec.name], spec, path) for spec in specs}
        for part in parts or [dict(arrays)]
    ]


def _share_rows(arrays: Mapping[str, Array]) -> bool:
    return len({x.shape[:1] for x in arrays.values()}) == 1


def _read_arrays(path: Path, signature: Signature) -> Mapping[str, Array]:
    specs = signature.inputs
    try:
        with path.open("rb") as file:
            stored = np.load(file)
            arrays: Mapping[str, Array] = (
                {specs[0].name: stored} if isinstance(stored, np.ndarray) else dict(stored)
            )
    except OSError as error:
        raise ModelError(f"cannot read the sample {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ModelError(
            f"the sample {path} is not a file of plain arrays from numpy.save or savez"
        ) from error
    if len(specs) == len(arrays) == 1:
        arrays = {specs[0].name: next(iter(arrays.values()))}
    if missing := [spec.name for spec in specs if spec.name not in arrays]:
        raise ModelError(
            f"the sample {path} lacks the inputs {missing}; save each by its name with numpy.savez"
        )
    return {spec.name: arrays[spec.name] for spec in specs}


def _as_input(array: Array, spec: TensorSpec, path: Path) -> Array:
    """Converts an array to an input's type and shape. Floats may change their width, and whole numbers their
    type, as long as they keep their values."""
    kind = np.dtype(spec.dtype).kind
    if array.dtype.kind in {"f": "biuf", "O": "U"}.get(kind, "biu") and array.size:
        with np.errstate(over="ignore"):
            converted = array.astype(spec.dtype, order="C")
        if np.isfinite(converted).all() if kind == "f" else (converted == array).all():
            return converted.reshape(_fit(array.shape, spec))
    raise ModelError(
        f"the sample {path} must have finite {spec.dtype} values for {spec.name!r}; it has {array.dtype}"
    )


def _fit(dims: Dims, spec: TensorSpec) -> Dims:
    if spec.dims is None:
        return dims
    whole = (max(1, spec.dims[0]), *dims) if len(dims) + 1 == len(spec.dims) else dims
    if len(whole) != len(spec.dims) or any(
        want not in (DYNAMIC, n) for n, want in zip(whole, spec.dims, strict=True)
    ):
        raise ModelError(
            f"its input {spec.name!r} is {list(spec.dims)}, which {format_shapes([dims])} does not fit"
        )
    return whole
