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
class Shortcut:
    """A 1×1 convolution of another tensor, computed in place of reading a residual."""

    x: Shape
    stride: int


@dataclass(frozen=True)
class Chained:
    """A 1×1 convolution of the output, which gives a second output."""

    out_channels: int
    activation: Activation


@dataclass(frozen=True)
class Stem:
    """The input is the model's own, NCHW with `channels` channels, and STEM_POOL follows."""

    channels: int
    dtype: str


STEM_WINDOW = Window((7, 7), (2, 2), (3, 3), (3, 3))
STEM_POOL = Pool("max", Window((3, 3), (2, 2), (1, 1), (1, 1)))


@dataclass(frozen=True)
class ConvProblem:
    """`y = activation(conv(x, w) * scale + bias + residual)`, and the neighbours that are fused with it.

    The scale is folded into the weights unless `scaled`. With `mean`, x is averaged over each image
    first. With `output_dtype`, y is a model output.
    """

    precision: Precision
    x: Shape
    out_channels: int
    window: Window
    residual: bool = False
    activation: Activation = "none"
    scaled: bool = False
    shortcut: Shortcut | None = None
    chained: Chained | None = None
    stem: Stem | None = None
    mean: bool = False
    output_dtype: str | None = None

    @property
    def extras(self) -> frozenset[str]:
        """What a provider must support beyond a plain convolution."""
        names = ("scaled", "shortcut", "chained", "stem", "mean", "output_dtype")
        return frozenset(name for name in names if getattr(self, name))

    @property
    def is_pointwise(self) -> bool:
        return self.window == Window()

    @property
    def y(self) -> Shape:
        y = self.window.output(self.x, self.out_channels)
        return STEM_POOL.window.output(y, y.c) if self.stem else y._replace(h=1, w=1) if self.mean else y

    @property
    def depth(self) -> int:
        """Products in each output element."""
        return self.window.taps * self.x.c + (self.shortcut.x.c if self.shortcut else 0)

    @property
    def operations(self) -> int:
        """The multiplications and additions that the model asks for."""
        y = self.window.output(self.x, self.out_channels) if self.stem else self.y
        depth = self.window.taps * self.stem.channels if self.stem else self.depth
        return 2 * y.size * (depth + (self.chained.out_channels if self.chained else 0))

    def operands(self) -> dict[str, Operand]:
        precision, k = self.precision, self.out_channels
        dtype, y = precision.dtype, nhwc(self.y, precision)
        operands = {
            "x": nhwc(self.x, precision),
            "w": Operand((k, *self.window.size, self.x.c), dtype),
            "bias": Operand((k,), dtype),
            "y": Operand(y.dims, self.output_dtype or dtype),
        }
        if self.residual:
            operands["residual"] = y
        if self.scaled:
            operands["scale"] = Operand((k,), "float32")
        if self.stem:
            operands["x"] = Operand(tuple(self.x._replace(c=self.stem.channels)), self.stem.dtype)
            operands["w"] = Operand((7, k, 4, 8), dtype)
        if self.shortcut:
            operands["shortcut_x"] = nhwc(self.shortcut.x, precision)
            operands["shortcut_w"] = Operand((k, 1, 1, self.shortcut.x.c), dtype)
            operands["shortcut_bias"] = operands["bias"]
        if self.chained:
            operands["chained_w"] = Operand((self.chained.out_channels, 1, 1, k), dtype)
            operands["chained_bias"] = Operand((self.chained.out_channels,), dtype)
            operands["chained_y"] = nhwc(self.y._replace(c=self.chained.out_channels), precision)
        return operands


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


SimpleProblem = PointwiseProblem | PoolProblem | GlobalMeanProblem | SoftmaxProblem | LayoutProblem
Problem = ConvProblem | SimpleProblem
