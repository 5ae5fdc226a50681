"""The graph: a few operators over tensors of one concrete shape each.

Every tensor has four axes; a matrix is a tensor whose height and width are 1. Between `Pack` and
`Unpack`, tensors are stored as NHWC in the type of the precision that is chosen later.
Every operator treats the rows of a batch separately, which is what makes merging requests safe.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Activation = Literal["none", "relu", "silu"]


class Shape(NamedTuple):
    n: int
    c: int
    h: int
    w: int

    @property
    def pixels(self) -> int:
        return self.n * self.h * self.w

    @property
    def size(self) -> int:
        return self.pixels * self.c


@dataclass(frozen=True)
class Tensor:
    id: int
    shape: Shape


@dataclass(frozen=True)
class Window:
    """How a filter or a pool slides. Pairs are (height, width)."""

    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    pad_before: tuple[int, int] = (0, 0)
    pad_after: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def reach(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def positions(self, axis: int, length: int, ceil_mode: bool = False) -> int:
        stride, before = self.stride[axis], self.pad_before[axis]
        slack = length + before + self.pad_after[axis] - self.reach(axis)
        if not ceil_mode:
            return slack // stride + 1
        count = -(-slack // stride) + 1
        # A window that would start in the trailing padding is dropped.
        return count - 1 if (count - 1) * stride >= length + before else count

    def output(self, x: Shape, channels: int, ceil_mode: bool = False) -> Shape:
        return Shape(x.n, channels, self.positions(0, x.h, ceil_mode), self.positions(1, x.w, ceil_mode))


@dataclass(frozen=True, eq=False)
class Epilogue:
    """`activation(x * scale + bias + residual)`, with one float64 scale and bias for each channel.

    The residual, if there is one, is the node's second input.
    """

    scale: Array
    bias: Array
    residual: bool = False
    activation: Activation = "none"

    @classmethod
    def identity(cls, channels: int) -> "Epilogue":
        return cls(np.ones(channels), np.zeros(channels))

    def then(self, other: "Epilogue") -> "Epilogue | None":
        """The one epilogue that does this and then `other`, if there is one."""
        if self.activation != "none":
            return None
        if self.residual and (other.residual or np.any(other.scale != 1)):
            return None
        return Epilogue(
            self.scale * other.scale,
            self.bias * other.scale + other.bias,
            self.residual or other.residual,
            other.activation,
        )


@dataclass(frozen=True, eq=False)
class Conv:
    """`weight` is [out channels, in channels, height, width], as the file has it."""

    weight: Array
    window: Window
    epilogue: Epilogue


@dataclass(frozen=True)
class Pointwise:
    """An epilogue on its own: BatchNorm, an addition or an activation."""

    epilogue: Epilogue


@dataclass(frozen=True)
class Pool:
    """`mean` divides by the taps inside the image, `padded_mean` by those inside its padding too."""

    kind: Literal["max", "mean", "padded_mean"]
    window: Window


@dataclass(frozen=True)
class GlobalMean:
    """The mean over height and width."""


@dataclass(frozen=True)
class Softmax:
    """Softmax over the channels."""


@dataclass(frozen=True)
class Pack:
    """From a model input, NCHW in `dtype`, to NHWC. Channels that the output adds are zero."""

    dtype: str


@dataclass(frozen=True)
class Unpack:
    """From NHWC to a model output, NCHW in `dtype`."""

    dtype: str


Op = Conv | Pointwise | Pool | GlobalMean | Softmax | Pack | Unpack


@dataclass(frozen=True)
class Node:
    """`name` is unique in its graph. `op_type` is the ONNX type of the main node that it came from."""

    name: str
    op_type: str
    op: Op
    inputs: tuple[Tensor, ...]
    output: Tensor


@dataclass(frozen=True)
class Port:
    """A model input or output, with the axes and type that callers see."""

    name: str
    dims: tuple[int, ...]
    dtype: str
    tensor: Tensor


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Port, ...]

    def readers(self, tensor: Tensor) -> list[Node]:
        """A node is listed once for each of its inputs that is `tensor`."""
        return [node for node in self.nodes for read in node.inputs if read.id == tensor.id]
