"""What the readers of each ONNX value ask of the node that computes it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import TensorProto

from gpu.graph.host import OnnxNode

# These turn an error in the last bit into one of a whole unit.
_DISCRETE = {"Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod", "Round"}
_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
# These give the same bits on any device, if their inputs are the same.
_REPRODUCIBLE = {
    "Abs", "Add", "Cast", "Clip", "Concat", "Div", "Expand", "Flatten", "Gather", "Identity", "Max", "Min",
    "Mul", "Neg", "Reciprocal", "Relu", "Reshape", "Slice", "Split", "Squeeze", "Sub", "Tile", "Transpose",
    "Unsqueeze", "Where",
}  # fmt: skip
_PRODUCTS = {"Conv", "ConvTranspose", "FusedConv", "Gemm", "MatMul"}


class Usage(NamedTuple):
    """The values that are `exact`, because they are later rounded or compared, and those that anything
    other than a convolution or a matrix product reads. Of one not `read_by_value`, only the shape counts."""

    exact: set[str]
    read_otherwise: set[str]
    read_by_value: set[str]


def is_discrete(node: OnnxNode) -> bool:
    return node.op_type in _DISCRETE or (node.op_type == "Cast" and node.attributes["to"] not in _FLOATS)


def find_usage(nodes: Sequence[OnnxNode], outputs: Collection[str]) -> Usage:
    usage = Usage(set(), set(outputs), set(outputs))
    for node in reversed(nodes):
        if is_discrete(node) or (node.op_type in _REPRODUCIBLE and not usage.exact.isdisjoint(node.outputs)):
            usage.exact.update(node.reads)
        if node.op_type not in _PRODUCTS:
            usage.read_otherwise.update(node.reads)
        if node.op_type != "Shape" and (node.op_type != "Add" or node.outputs[0] in usage.read_by_value):
            usage.read_by_value.update(node.reads)
    return usage
