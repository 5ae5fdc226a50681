"""What a step has to compute, without names, values or addresses.

Layers of the same shape are the same problem, and so are planned once. A problem's operands are
known by role ("x", "w", "y"); tensors are NHWC and filters are [out, height, width, in].
"""

import math
from dataclasses import dataclass

from gpu.graph.ir import Activation, Pool, Shape, Window
from gpu.kernels.precision import DTYPES, Precision


@dataclass(frozen=True)
class Operand:
    dims: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize


def nhwc(shape: Shape, precision: Precision) -> Operand:
    return Operand((shape.n, shape.h, shape.w, shape.c), precision.dtype)


@dataclass(frozen=True)
class ConvProblem:
    """`y = activation(conv(x, w) + bias + residual)`."""

    precision: Precision
    x: Shape
    out_channels: int
    window: Window
    residual: bool = False
    activation: Activation = "none"

    @property
    def y(self) -> Shape:
        return self.window.output(self.x, self.out_channels)

    def operands(self) -> dict[str, Operand]:
        y = nhwc(self.y, self.precision)
        return {
            "x": nhwc(self.x, self.precision),
            "w": Operand((self.out_channels, *self.window.size, self.x.c), y.dtype),
            "bias": Operand((self.out_channels,), y.dtype),
            **({"residual": y} if self.residual else {}),
            "y": y,
        }


@dataclass(frozen=True)
class PointwiseProblem:
    """`y = activation(x * scale + bias + residual)`."""

    precision: Precision
    x: Shape
    residual: bool
    activation: Activation

    def operands(self) -> dict[str, Operand]:
        x, vector = nhwc(self.x, self.precision), Operand((self.x.c,), "float32")
        return {"x": x, "scale": vector, "bias": vector, **({"residual": x} if self.residual else {}), "y": x}


@dataclass(frozen=True)
class PoolProblem:
    precision: Precision
    x: Shape
    y: Shape
    pool: Pool

    def operands(self) -> dict[str, Operand]:
        return {"x": nhwc(self.x, self.precision), "y": nhwc(self.y, self.precision)}


@dataclass(frozen=True)
class GlobalMeanProblem:
    precision: Precision
    x: Shape

    def operands(self) -> dict[str, Operand]:
        return {"x": nhwc(self.x, self.precision), "y": nhwc(self.x._replace(h=1, w=1), self.precision)}


@dataclass(frozen=True)
class SoftmaxProblem:
    precision: Precision
    x: Shape

    def operands(self) -> dict[str, Operand]:
        return dict.fromkeys(("x", "y"), nhwc(self.x, self.precision))


@dataclass(frozen=True)
class LayoutProblem:
    """Between the model's own NCHW tensor and NHWC, where `packed_channels` may add zero channels."""

    precision: Precision
    planar: Shape
    planar_dtype: str
    packed_channels: int
    pack: bool

    def operands(self) -> dict[str, Operand]:
        planar = Operand(tuple(self.planar), self.planar_dtype)
        packed = nhwc(self.planar._replace(c=self.packed_channels), self.precision)
        return {"x": planar, "y": packed} if self.pack else {"x": packed, "y": planar}


Problem = ConvProblem | PointwiseProblem | PoolProblem | GlobalMeanProblem | SoftmaxProblem | LayoutProblem
