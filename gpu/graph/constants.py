"""Constant folding: all that does not depend on an input is computed once, on the host."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from gpu.errors import UnsupportedModelError
from gpu.graph.ir import Array
from gpu.graph.onnx_file import Signature, signature

STANDARD_DOMAINS = ("", "ai.onnx")
# Their value differs from run to run, or depends on names that their inputs do not list.
_NEVER_CONSTANT = {
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
    "If", "Loop", "Scan",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class FoldedModel:
    """The nodes that depend on an input, and the values of everything else."""

    signature: Signature
    opset: int
    nodes: tuple[onnx.NodeProto, ...]
    constants: Mapping[str, Array]


def fold_constants(model: onnx.ModelProto) -> FoldedModel:
    opset = max((use.version for use in model.opset_import if use.domain in STANDARD_DOMAINS), default=0)
    try:
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    except (TypeError, ValueError) as error:
        raise UnsupportedModelError(f"a weight cannot be read: {error}") from error
    nodes = []
    for node in model.graph.node:
        if is_foldable(node, constants):
            constants.update(evaluate(node, constants, opset))
        else:
            nodes.append(node)
    return FoldedModel(signature(model), opset, tuple(nodes), constants)


def is_foldable(node: onnx.NodeProto, known: Mapping[str, object]) -> bool:
    return (
        node.domain in STANDARD_DOMAINS
        and node.op_type not in _NEVER_CONSTANT
        and all(name in known for name in node.input if name)
    )


def evaluate(node: onnx.NodeProto, known: Mapping[str, Array], opset: int) -> dict[str, Array]:
    """The node's outputs, by ONNX Runtime."""
    if node.op_type == "Identity":
        return {node.output[0]: known[node.input[0]]}
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return {node.output[0]: numpy_helper.to_array(node.attribute[0].t)}
    feeds = {name: known[name] for name in node.input if name}
    outputs = [name for name in node.output if name]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    graph = helper.make_graph([node], "fold", inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(outputs, map(np.asarray, session.run(outputs, feeds)), strict=True))
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise UnsupportedModelError(f"the {node.op_type} node {node.name!r} cannot be folded") from error
