"""A model's graph without its weights, from which a worker infers the size of a request's outputs."""

import math
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import helper

from gpu.errors import ModelError
from gpu.graph.onnx_file import read_structure
from gpu.graph.tensors import Dims

# Shape inference reads a constant's values only where they are a shape, a scale or the like.
_MAX_KEPT_ELEMENTS = 64


def read_shape_graph(path: Path) -> bytes:
    """Serialises an ONNX file's graph, with each weight as an input of its shape. The shapes that the file
    declares for other values go, since they are often those of one example. It is empty for any other
    path."""
    try:
        model = read_structure(path)
    except ModelError:
        return b""
    graph, weights = model.graph, {}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if math.prod(tensor.dims) > _MAX_KEPT_ELEMENTS:
            weights[tensor.name] = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            del graph.initializer[index]
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and math.prod((value := node.attribute[0].t).dims) > _MAX_KEPT_ELEMENTS:
            weights[node.output[0]] = helper.make_tensor_value_info(
                node.output[0], value.data_type, value.dims
            )
            del graph.node[index]
    declared = {value.name for value in graph.input}
    graph.input.extend(value for name, value in weights.items() if name not in declared)
    del graph.value_info[:]
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    return model.SerializeToString()


def infer_output_shapes(shape_graph: bytes, inputs: dict[str, Dims]) -> dict[str, Dims]:
    """The shape of each output that ONNX's shape inference can tell from those of the inputs."""
    model, shapes = onnx.ModelProto.FromString(shape_graph), {}
    for value in model.graph.input:
        if value.name in inputs:
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element_type, inputs[value.name]))
    with suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError
    ):
        for output in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output:
            declared = output.type.tensor_type
            dims = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in declared.shape.dim]
            if declared.HasField("shape") and min(dims, default=0) >= 0:
                shapes[output.name] = tuple(dims)
    return shapes
