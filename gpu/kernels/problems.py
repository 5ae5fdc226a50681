"""What a step has to compute, without names, values or addresses.

Layers of the same shape are the same problem, and so are planned once. A problem's operands are
known by role ("x", "w", "y"); tensors are NHWC and filters are [out, height, width, in].
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gpu.graph.ir import Activation, Map, MatMul, Pool, Shape, Softmax, Window
from gpu.graph.tensors import Dims
from gpu.kernels.precision import DTYPES, Precision


class Operand(NamedTuple):
    """With a `pitch`, its last axis is the first part of one of that length."""

    dims: Dims
    dtype: str
    pitch: int = 0

    @property
    def with_gaps(self) -> "Operand":
        return Operand((*self.dims[:-1], self.pitch), self.dtype) if self.pitch else self

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize


def nhwc(shape: Shape, precision: Precision, pitch: int = 0) -> Operand:
    return Operand((shape.n, shape.h, shape.w, shape.c), precision.dtype, 0 if pitch == shape.c else pitch)


class Pitches(NamedTuple):
    """From one pixel to the next in each tensor, which may be some of the channels of a wider one."""

    x: int
    residual: int
    y: int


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
class Planar:
    """The input is NCHW with `channels` channels, as the model's own is."""

    channels: int
    dtype: str


POINTWISE = Window()
STEM_WINDOW = Window((7, 7), (2, 2), (3, 3), (3, 3))
STEM_POOL = Pool("max", Window((3, 3), (2, 2), (1, 1), (1, 1)))


@dataclass(frozen=True)
class ConvProblem:
    """`y = activation(conv(x, w) * scale + bias + residual)`, and the neighbours that are fused with it.

    The scale is folded into the weights unless `scaled`. With `mean`, x is averaged over each image
    first. With `output_dtype`, y is a model output. A `stem` is a planar input, and STEM_POOL after the
    convolution. If `gated`, x is multiplied by a value for each image and channel. If `averaged`, "mean_y"
    gets y's mean over each image. An activation that is a formula places the residual itself.
    If `compensated`, each TF32 product is made of three, and is nearly as exact as float32.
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
    stem: Planar | None = None
    mean: bool = False
    output_dtype: str | None = None
    groups: int = 1
    pitches: Pitches | None = None
    planar: Planar | None = None
    gated: bool = False
    averaged: bool = False
    compensated: bool = False

    @cached_property
    def extras(self) -> frozenset[str]:
        """What a provider must support beyond a plain convolution."""
        names = ("scaled", "shortcut", "chained", "stem", "mean", "output_dtype", "pitches", "planar")
        found = {name for name in (*names, "gated", "averaged", "compensated") if getattr(self, name)}
        found |= {"depthwise" if self.is_depthwise else "groups"} if self.groups > 1 else set()
        return frozenset(found if isinstance(self.activation, str) else found | {"formula"})

    @property
    def math(self) -> str:
        """The arithmetic of convserve's own kernels."""
        return "tf32x3" if self.compensated else self.precision.value

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.x.c == self.out_channels

    @property
    def pitch(self) -> Pitches:
        return self.pitches or Pitches(self.x.c, self.out_channels, self.out_channels)

    @property
    def vectors(self) -> int:
        """How many constants for each channel its activation reads."""
        return 0 if isinstance(self.activation, str) else self.activation.inputs - 1 - self.residual

    @property
    def is_pointwise(self) -> bool:
        return self.window == POINTWISE

    @cached_property
    def y(self) -> Shape:
        y = self.window.output(self.x, self.out_channels)
        return STEM_POOL.window.output(y, y.c) if self.stem else y._replace(h=1, w=1) if self.mean else y

    @property
    def depth(self) -> int:
        """Products in each output element."""
        return self.window.taps * self.x.c // self.groups + (self.shortcut.x.c if self.shortcut else 0)

    @property
    def operations(self) -> int:
        """The multiplications and additions that the model asks for."""
        y = self.window.output(self.x, self.out_channels) if self.stem else self.y
        planar = self.stem or self.planar
        depth = self.window.taps * planar.channels if planar else self.depth
        return 2 * y.size * (depth + (self.chained.out_channels if self.chained else 0))

    def operands(self) -> dict[str, Operand]:
        precision, k = self.precision, self.out_channels
        dtype, pitch = precision.dtype, self.pitch
        y = nhwc(self.y, precision, pitch.y)
        operands = {
            "x": nhwc(self.x, precision, pitch.x),
            "w": Operand((k, *self.window.size, self.x.c // self.groups), dtype),
            "bias": Operand((k,), dtype),
            "y": Operand(y.dims, self.output_dtype or dtype, y.pitch),
        }
        if self.residual:
            operands["residual"] = nhwc(self.y, precision, pitch.residual)
        if self.vectors:
            operands["vectors"] = Operand((self.vectors, k), "float32")
        if self.is_depthwise:
            operands["w"] = Operand((*self.window.size, k), dtype)
        if self.gated:
            operands["gate"] = Operand((self.x.n, 1, 1, self.x.c), dtype)
        if self.averaged:
            operands["mean_y"] = Operand((self.x.n, 1, 1, k), dtype)
        if self.scaled:
            operands["scale"] = Operand((k,), "float32")
        if planar := self.stem or self.planar:
            operands["x"] = Operand(tuple(self.x._replace(c=planar.channels)), planar.dtype)
        if self.stem:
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
class PoolProblem:
    precision: Precision
    x: Shape
    y: Shape
    pool: Pool
    x_pitch: int
    y_pitch: int

    def operands(self) -> dict[str, Operand]:
        return {
            "x": nhwc(self.x, self.precision, self.x_pitch),
            "y": nhwc(self.y, self.precision, self.y_pitch),
        }


@dataclass(frozen=True)
class PackProblem:
    """From NCHW in `dtype`, with under four channels, to NHWC with four."""

    precision: Precision
    x: Shape
    dtype: str

    def operands(self) -> dict[str, Operand]:
        return {"x": Operand(tuple(self.x), self.dtype), "y": nhwc(self.x._replace(c=4), self.precision)}


class View(NamedTuple):
    """A tensor with any strides. Unless it is `aligned` to 16 bytes, it is read an element at a time."""

    shape: Dims
    strides: Dims
    dtype: str
    aligned: bool


@dataclass(frozen=True)
class StridedProblem:
    """An operator that takes any strides. `views` has its roles, with "y" last."""

    precision: Precision
    op: Map | Softmax | MatMul
    views: tuple[tuple[str, View], ...]

    def operands(self) -> dict[str, Operand]:
        """An axis that is broadcast has length 1."""
        return {
            role: Operand(
                tuple([n if step else 1 for n, step in zip(x.shape, x.strides, strict=True)]), x.dtype
            )
            for role, x in self.views
        }


@dataclass(frozen=True)
class HostProblem:
    """A copy between the device and the host, or a node that ONNX Runtime runs, and why it does."""

    algorithm: Literal["to_host", "to_device", "onnxruntime"]
    reason: str | None = None

    def operands(self) -> dict[str, Operand]:
        return {}


SimpleProblem = PoolProblem | PackProblem | StridedProblem
Problem = ConvProblem | SimpleProblem | HostProblem
