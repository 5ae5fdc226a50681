"""ONNX functions: a file's own, which are inlined, and the bodies that define some standard operators."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper

from gpu.errors import UnsupportedModelError
from gpu.graph.host import OnnxNode, standard_opset
from gpu.graph.onnx_file import all_nodes, without_weights

# The type and the rank of each input that a node is given.
InputTypes = Sequence[tuple[np.dtype[Any], int] | None]


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of a model with no calls of its own functions, and none of its main graph's initializers."""
    model = without_weights(model)
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    # One level at a time, since a default applies also where a caller passes on an attribute that it lacks.
    for _ in functions:
        calls = [n for n in all_nodes(model.graph.node) if (n.domain, n.op_type, n.overload) in functions]
        if not calls:
            break
        for call in calls:
            _add_defaults(call, functions[call.domain, call.op_type, call.overload].attribute_proto)
        model = _inline_once(model, functions)
    return model


def has_function_body(node: OnnxNode, opset: int) -> bool:
    return node.is_standard and _has_body(node.op_type, opset)


def function_body(
    node: OnnxNode, types: InputTypes, opsets: Sequence[onnx.OperatorSetIdProto]
) -> onnx.GraphProto:
    """The graph that ONNX defines a standard node as, with the inputs and outputs that the node has."""
    call, opset = deepcopy(node.proto), standard_opset(opsets)
    call.input[:] = [f"input.{index}" if given else "" for index, given in enumerate(types)]
    call.output[:] = [name and f"output.{index}" for index, name in enumerate(node.outputs)]
    declared = onnx.defs.get_schema(node.op_type, opset).attributes.values()
    _add_defaults(call, (each.default_value for each in declared if each.default_value.name))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(given[0]), [None] * given[1])
        for name, given in zip(call.input, types, strict=True)
        if given
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in call.output if name]
    # The inliner asks for the type of an input that is left out, too.
    omitted = [helper.make_tensor_value_info("", onnx.TensorProto.FLOAT, None)]
    model = helper.make_model(
        helper.make_graph([call], "call", inputs, outputs, value_info=omitted), opset_imports=opsets
    )
    try:
        graph = onnx.inliner.inline_selected_functions(
            model, [("", node.op_type)], inline_schema_functions=True
        ).graph
    except Exception as error:  # the inliner's errors share no narrower base
        raise UnsupportedModelError(f"ONNX cannot expand it: {error}") from error
    if any(inner.op_type == node.op_type for inner in graph.node):
        raise UnsupportedModelError("the operator has no GPU kernel")
    return graph


@cache
def _has_body(op_type: str, opset: int) -> bool:
    if not onnx.defs.has(op_type, opset):
        return False
    schema = onnx.defs.get_schema(op_type, opset)
    return any(getattr(schema, kind) for kind in ("has_function", "has_context_dependent_function"))


def _add_defaults(call: onnx.NodeProto, defaults: Iterable[onnx.AttributeProto]) -> None:
    given = {attribute.name for attribute in call.attribute}
    call.attribute.extend(default for default in defaults if default.name not in given)


def _inline_once(
    model: onnx.ModelProto, functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
) -> onnx.ModelProto:
    """Inlines the graph's calls, but not those inside the functions, which are hidden by another overload."""
    del model.functions[:]
    model.functions.extend(functions.values())
    for node in all_nodes(node for function in model.functions for node in function.node):
        if (node.domain, node.op_type, node.overload) in functions:
            node.overload += "?"
    model = onnx.inliner.inline_local_functions(model, convert_version=False)
    for node in all_nodes(model.graph.node):
        node.overload = node.overload.removesuffix("?")
    return model
