"""Optional inputs: the initializers that a file also lists as inputs, so that a request may override them."""

from collections.abc import Collection

import onnx
from onnx import numpy_helper

from gpu.graph.tensors import Array


def read_defaults(model: onnx.ModelProto, names: Collection[str]) -> dict[str, Array]:
    """The values of those of the named inputs that have an initializer."""
    wanted = {value.name for value in model.graph.input if value.name in names}
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer if each.name in wanted}


def remove_defaults(model: onnx.ModelProto, names: Collection[str]) -> None:
    """Makes these ordinary inputs. A worker sends the default for a request that leaves one out."""
    initializers = model.graph.initializer
    for index in reversed([index for index, each in enumerate(initializers) if each.name in names]):
        del initializers[index]
