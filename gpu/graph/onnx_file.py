"""Reading an ONNX file, and what it declares about its inputs and outputs."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import onnx
import orjson
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from gpu.errors import ModelError

DYNAMIC = -1
_LFS_POINTER = b"version https://git-lfs"
_SERVED_TYPES = {
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64", "object",
}  # fmt: skip


@dataclass(frozen=True)
class TensorSpec:
    """A declared input or output. `dtype` is NumPy's name ("object" for strings), and `dims` is None where
    not even the rank is declared."""

    name: str
    dtype: str
    dims: tuple[int, ...] | None


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_structure(path: Path) -> onnx.ModelProto:
    """Reads a model without its external data."""
    try:
        refuse_lfs_pointer(path)
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"{path} is not an ONNX model, or is cut off") from error
    if not model.graph.output:
        raise ModelError(f"{path} is not an ONNX model: it has no graph with outputs")
    return model


def external_files(model: onnx.ModelProto) -> set[str]:
    return {_location(tensor) for tensor in _tensors(model.graph) if uses_external_data(tensor)}


def read_model(path: Path) -> onnx.ModelProto:
    """Reads a whole model. onnx's own loader refuses symlinks, which hub caches and volumes are made of."""
    model = read_structure(path)
    for tensor in filter(uses_external_data, _tensors(model.graph)):
        info, data_path = ExternalDataInfo(tensor), path.parent / _location(tensor)
        try:
            refuse_lfs_pointer(data_path)
            with data_path.open("rb") as file:
                file.seek(info.offset or 0)
                tensor.raw_data = data = file.read(-1 if info.length is None else info.length)
        except OSError as error:
            raise ModelError(f"{path} keeps its weights in {data_path}: {error.strerror}") from error
        if info.length and len(data) < info.length:
            raise ModelError(f"{data_path} is cut off: it ends inside the tensor {tensor.name!r}")
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return model


def signature(model: onnx.ModelProto) -> Signature:
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    return Signature(
        tuple(_spec(value) for value in graph.input if value.name not in weights),
        tuple(_spec(value) for value in graph.output),
    )


def file_precision(model: onnx.ModelProto) -> str:
    """The precision of the largest weight, or else of the first input."""
    graph, names = model.graph, {"FLOAT16": "fp16", "BFLOAT16": "bf16", "DOUBLE": "fp64", "INT8": "int8"}
    weights = ((len(tensor.dims), math.prod(tensor.dims), tensor.data_type) for tensor in _tensors(graph))
    first = next((value.type.tensor_type.elem_type for value in graph.input), 0)
    return names.get(onnx.TensorProto.DataType.Name(max(weights, default=(0, 0, first))[2]), "fp32")


def structure_digest(model: onnx.ModelProto) -> str:
    """A digest of the file's operators and the dimensions of its weights, but not of their values or order.

    Plan stores know a model by this, so it must stay as it is.
    """
    nodes = sorted(
        (node.op_type, sorted((each.name, each.i, list(each.ints)) for each in node.attribute))
        for node in model.graph.node
    )
    weights = sorted(list(tensor.dims) for tensor in model.graph.initializer)
    return hashlib.sha256(orjson.dumps([nodes, weights], default=bytes.hex)).hexdigest()[:24]


def ends_in_probabilities(model: onnx.ModelProto) -> bool:
    """Whether the first output is a Softmax or a Sigmoid, apart from changes of shape and type."""
    name = model.graph.output[0].name
    for node in reversed(model.graph.node):
        if name in node.output:
            if node.op_type not in ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Dropout"):
                return node.op_type in ("Softmax", "Sigmoid")
            name = node.input[0]
    return False


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    declared = value.type.tensor_type
    if not declared.elem_type:
        raise ModelError(f"{value.name!r} is not a tensor; only tensors can be inputs and outputs")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type).name
    if dtype not in _SERVED_TYPES:
        raise ModelError(f"{value.name!r} has the type {dtype}, which cannot be an input or output")
    dims = tuple(dim.dim_value if dim.dim_value > 0 else DYNAMIC for dim in declared.shape.dim)
    return TensorSpec(value.name, dtype, dims if declared.HasField("shape") else None)


def _location(tensor: onnx.TensorProto) -> str:
    location = PurePosixPath(ExternalDataInfo(tensor).location)
    if location.is_absolute() or ".." in location.parts:
        raise ModelError(f"the external data file {str(location)!r} is outside the model's folder")
    return str(location)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors(attribute.g)
