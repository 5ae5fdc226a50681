"""What an ONNX name can stand for while a graph is imported."""

from dataclasses import dataclass
from typing import NamedTuple

from gpu.graph.builder import DType
from gpu.graph.tensors import Array, Dims, Tensor


@dataclass(frozen=True, eq=False)
class OnHost:
    """A value that the host has. Unless it `is_sized`, its shape and type are known only at each run."""

    tensor: Tensor
    is_sized: bool


@dataclass(frozen=True, eq=False)
class TensorSequence:
    """An ONNX sequence whose length is known. An empty one has only its `dtype`."""

    items: tuple["Value", ...]
    dtype: DType | None = None


class StackedIndices(NamedTuple):
    """A large constant that is kept as the parts of a Concat along its last axis, each of which repeats a
    short vector. PyTorch writes an assignment to a slice as a ScatterND at such indices."""

    parts: tuple[Array, ...]


Value = Tensor | Array | OnHost | TensorSequence


def shape_of(value: Value) -> Dims | None:
    """A tensor's shape, if it is known before the run."""
    if isinstance(value, OnHost):
        return value.tensor.shape if value.is_sized else None
    return None if isinstance(value, TensorSequence) else value.shape
