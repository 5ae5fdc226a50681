"""Reading an ONNX file, and what it declares about its inputs and outputs."""

import hashlib
import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath

import onnx
import orjson
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from gpu.errors import ModelError

DYNAMIC = -1
_LFS_POINTER = b"version https://git-lfs"
_PRECISIONS: dict[int, str] = {
    onnx.TensorProto.FLOAT: "fp32", onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16",
    onnx.TensorProto.DOUBLE: "fp64", onnx.TensorProto.INT8: "int8",
}  # fmt: skip
_KEEP_VALUES = {
    "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout",
    "QuantizeLinear", "DequantizeLinear",
}  # fmt: skip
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
    _sort_nodes(model.graph)
    for function in model.functions:
        _sort_nodes(function)
    return model


def external_files(model: onnx.ModelProto) -> set[str]:
    return {_location(tensor) for tensor in _tensors(model) if uses_external_data(tensor)}


def read_model(path: Path) -> onnx.ModelProto:
    """Reads a whole model. onnx's own loader refuses symlinks, which hub caches and volumes are made of."""
    model = read_structure(path)
    for tensor in filter(uses_external_data, _tensors(model)):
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
    weights = _initializer_names(graph)
    return Signature(
        tuple(_spec(value) for value in graph.input if value.name not in weights),
        tuple(_spec(value) for value in graph.output),
    )


def file_precision(model: onnx.ModelProto) -> str:
    """The precision that most elements of the weights have, or else that of the first input."""
    counts: Counter[int] = Counter()
    for tensor in _tensors(model):
        if tensor.data_type in _PRECISIONS:
            counts[tensor.data_type] += math.prod(tensor.dims)
    first = next((value.type.tensor_type.elem_type for value in model.graph.input), 0)
    return _PRECISIONS.get(max(counts, key=counts.__getitem__, default=first), "fp32")


def tensor_bytes(tensor: onnx.TensorProto) -> int:
    is_known = tensor.data_type in onnx.helper.get_all_tensor_dtypes()
    return (
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        if is_known
        else 0
    )


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without the main graph's initializers, which onnx's tools can take however large the file is."""
    graph = model.graph
    bare = onnx.helper.make_graph(
        graph.node, graph.name, graph.input, graph.output, value_info=graph.value_info
    )
    return onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions, graph=bare
    )


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from all_nodes(graph.node)


def node_reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the names from outside that its subgraphs read."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        own = {value.name for value in graph.input} | _initializer_names(graph)
        own.update(name for inner in graph.node for name in inner.output)
        wanted = [name for inner in graph.node for name in node_reads(inner)]
        yield from (name for name in wanted + [output.name for output in graph.output] if name not in own)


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
            if node.op_type not in _KEEP_VALUES:
                return node.op_type.removeprefix("QLinear") in ("Softmax", "Sigmoid")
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


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _initializer_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {
        each.values.name for each in graph.sparse_initializer
    }


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and tensor attribute, dense or sparse, in subgraphs and functions too."""
    nodes = list(all_nodes([*model.graph.node, *(node for each in model.functions for node in each.node)]))
    sparse: list[onnx.SparseTensorProto] = []
    for graph in (model.graph, *(graph for node in nodes for graph in _subgraphs(node))):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    defaults = (attribute for function in model.functions for attribute in function.attribute_proto)
    for attribute in (*defaults, *(attribute for node in nodes for attribute in node.attribute)):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        sparse += (
            [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
        )
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _sort_nodes(owner: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Puts each node after those whose outputs it reads, and otherwise keeps their order."""
    nodes = list(owner.node)
    for graph in (graph for node in nodes for graph in _subgraphs(node)):
        _sort_nodes(graph)
    writers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources = [{writers[name] for name in node_reads(node) if name in writers} for node in nodes]
    if all(source < index for index, own in enumerate(sources) for source in own):
        return
    sorter, ready, order = TopologicalSorter(dict(enumerate(sources))), list[int](), []
    try:
        sorter.prepare()
    except CycleError as error:
        names = " → ".join(repr(nodes[index].name or nodes[index].output[0]) for index in error.args[1][:8])
        raise ModelError(f"its nodes form a cycle: {names}") from None
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    ordered = [deepcopy(nodes[index]) for index in order]
    del owner.node[:]
    owner.node.extend(ordered)
