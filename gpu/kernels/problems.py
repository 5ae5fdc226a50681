"""Problems: what a step has to compute, without names, values or addresses.

Layers of the same shape are the same problem, and so are planned once. A problem's operands are
known by role ("x", "w", "y"); tensors are NHWC and filters are [out, height, width, in].
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, TypeVar

from gpu.graph.formula import Formula
from gpu.graph.ir import Activation, Attention, Conv, Indexed, Map, MatMul, Pool, Shape, Softmax, Window
from gpu.graph.tensors import Dims
from gpu.kernels.precision import DTYPES, Math

POINTWISE = Window()
# Groups are merged until they have this many channels, since tensor cores multiply no fewer as fast.
_MIN_GROUP_CHANNELS = 32


class Operand(NamedTuple):
    """The dimensions and type of one operand. With a `pitch`, its last axis is the start of a longer one."""

    dims: Dims
    dtype: str
    pitch: int = 0

    @property
    def with_gaps(self) -> "Operand":
        """The wider tensor that it is a slice of."""
        return Operand((*self.dims[:-1], self.pitch), self.dtype) if self.pitch else self

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize


def nhwc(shape: Shape, dtype: str, pitch: int = 0) -> Operand:
    return Operand((shape.n, shape.h, shape.w, shape.c), dtype, 0 if pitch == shape.c else pitch)


class Pitches(NamedTuple):
    """Elements from one pixel to the next in each tensor, which may be a channel slice of a wider one."""

    x: int
    residual: int
    y: int


class ConvTypes(NamedTuple):
    """A convolution's arithmetic and operand types. The residual has y's type, unless it names another."""

    math: Math
    x: str
    w: str
    y: str
    residual: str = ""

    @classmethod
    def uniform(cls, math: Math) -> "ConvTypes":
        return cls(math, math.dtype, math.dtype, math.dtype)

    @property
    def bias(self) -> str:
        return "float32" if self.math is Math.INT8 else self.w


class Fusion:
    """Work that a convolution's kernel does beside the convolution. `gpu.kernels.fusions` has each kind.

    A fusion says how it changes the problem. Only providers that list its class are offered the problem.
    """

    # Its name in the plan store.
    key: ClassVar[str]
    # The roles that the kernel then does without.
    removes: ClassVar[tuple[str, ...]] = ()

    def serialised(self) -> object:
        """Its parameters in the plan store, as JSON."""
        return True

    def output(self, y: Shape) -> Shape:
        """The shape that is stored, given the convolution's own."""
        return y

    def operands(self, problem: "ConvProblem") -> dict[str, Operand]:
        """The operands that it adds or replaces."""
        return {}

    def operations(self, problem: "ConvProblem", count: int) -> int:
        """The problem's multiplications and additions, given the count without this fusion."""
        return count


class Trait(Enum):
    """A way, other than a fusion, in which a problem differs from a plain convolution."""

    GROUPED = auto()
    DEPTHWISE = auto()
    PITCHED = auto()
    FORMULA = auto()
    TF32X3 = auto()
    INT8 = auto()
    MIXED_TYPES = auto()


Feature = Trait | type[Fusion]
_Fusion = TypeVar("_Fusion", bound=Fusion)


@dataclass(frozen=True)
class ConvProblem:
    """`y = activation(conv(x, w) + bias + residual)`, and the work that is fused with it.

    An activation that is a formula places the residual itself. `fusions` are in the order of their keys.
    In INT8, the integer sums are multiplied by a per-channel "scale". An 8-bit y is rounded and saturated.
    """

    types: ConvTypes
    x: Shape
    out_channels: int
    window: Window
    residual: bool = False
    activation: Activation = "none"
    groups: int = 1
    pitches: Pitches | None = None
    fusions: tuple[Fusion, ...] = ()

    def fusing(self, *added: Fusion) -> "ConvProblem":
        return replace(self, fusions=tuple(sorted((*self.fusions, *added), key=lambda fusion: fusion.key)))

    def fusion(self, kind: type[_Fusion]) -> _Fusion | None:
        return next((fusion for fusion in self.fusions if isinstance(fusion, kind)), None)

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    @cached_property
    def features(self) -> frozenset[Feature]:
        """All that a provider must support beyond a plain convolution."""
        traits = {
            Trait.DEPTHWISE if self.is_depthwise else Trait.GROUPED: self.groups > 1,
            Trait.PITCHED: self.pitches is not None,
            Trait.FORMULA: not isinstance(self.activation, str),
            Trait.TF32X3: self.math is Math.TF32X3,
            Trait.INT8: self.math is Math.INT8,
            Trait.MIXED_TYPES: self.types != ConvTypes.uniform(self.math),
        }
        return frozenset([*(trait for trait, holds in traits.items() if holds), *map(type, self.fusions)])

    @property
    def math(self) -> Math:
        return self.types.math

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.x.c == self.out_channels

    @property
    def is_pointwise(self) -> bool:
        return self.window == POINTWISE

    @property
    def pitch(self) -> Pitches:
        return self.pitches or Pitches(self.x.c, self.y.c, self.y.c)

    @property
    def vectors(self) -> int:
        """How many per-channel constants its activation reads."""
        return 0 if isinstance(self.activation, str) else self.activation.inputs - 1 - self.residual

    @cached_property
    def sums(self) -> Shape:
        """The shape of the convolution's own result, before any fusion."""
        return self.window.output(self.x, self.out_channels)

    @cached_property
    def y(self) -> Shape:
        y = self.sums
        for fusion in self.fusions:
            y = fusion.output(y)
        return y

    @property
    def depth(self) -> int:
        """The products in each of the convolution's own sums: K of its implicit GEMM."""
        return self.window.taps * self.x.c // self.groups

    @property
    def operations(self) -> int:
        """The multiplications and additions that the model asks for."""
        count = 2 * self.sums.size * self.depth
        for fusion in self.fusions:
            count = fusion.operations(self, count)
        return count

    def operands(self) -> dict[str, Operand]:
        types, k, size = self.types, self.out_channels, self.window.size
        operands = {
            "x": nhwc(self.x, types.x, self.pitch.x),
            "w": Operand((*size, k) if self.is_depthwise else (k, *size, self.x.c // self.groups), types.w),
            "bias": Operand((k,), types.bias),
            "y": nhwc(self.y, types.y, self.pitch.y),
        }
        if self.residual:
            operands["residual"] = nhwc(self.y, types.residual or types.y, self.pitch.residual)
        if self.math is Math.INT8:
            operands["scale"] = Operand((k,), "float32")
        if self.vectors:
            operands["vectors"] = Operand((self.vectors, k), "float32")
        for fusion in self.fusions:
            operands |= fusion.operands(self)
            operands = {role: operand for role, operand in operands.items() if role not in fusion.removes}
        return operands


def kernel_groups(conv: Conv, channels: int) -> int:
    """The groups that a node's kernel runs. Narrow ones are merged, with zeros between their filters."""
    if conv.is_depthwise or conv.has_computed_weight:
        return conv.groups
    limit = min(conv.groups, channels // _MIN_GROUP_CHANNELS)
    return next((count for count in range(limit, 1, -1) if conv.groups % count == 0), 1)


class Requantization(NamedTuple):
    """How a pool converts: it subtracts an 8-bit x's `zero_point`, and applies a `formula` to its result."""

    zero_point: int | None
    formula: Formula
    y_dtype: str
    keeps_scale: bool


@dataclass(frozen=True)
class PoolProblem:
    """A pool over NHWC tensors. x has the `dtype`, and so has y unless there is a `requantization`."""

    dtype: str
    x: Shape
    y: Shape
    pool: Pool
    x_pitch: int
    y_pitch: int
    requantization: Requantization | None = None

    def operands(self) -> dict[str, Operand]:
        y_dtype = self.requantization.y_dtype if self.requantization else self.dtype
        return {"x": nhwc(self.x, self.dtype, self.x_pitch), "y": nhwc(self.y, y_dtype, self.y_pitch)}


@dataclass(frozen=True)
class PackProblem:
    """A conversion from NCHW with under four channels to NHWC with four. A `formula` quantises it."""

    x: Shape
    x_dtype: str
    y_dtype: str
    formula: Formula | None = None

    def operands(self) -> dict[str, Operand]:
        return {"x": Operand(tuple(self.x), self.x_dtype), "y": nhwc(self.x._replace(c=4), self.y_dtype)}


class View(NamedTuple):
    """A tensor with any strides. Unless it is `aligned` to 16 bytes, it is read an element at a time."""

    shape: Dims
    strides: Dims
    dtype: str
    aligned: bool


@dataclass(frozen=True)
class StridedProblem:
    """An operator other than a convolution or a pool. `views` has its operands by role, the outputs last."""

    op: Map | Softmax | MatMul | Attention | Indexed
    views: tuple[tuple[str, View], ...]
    math: Math = Math.FP32

    def operands(self) -> dict[str, Operand]:
        """Its operands, with a length of 1 along each axis that is broadcast."""
        return {
            role: Operand(
                tuple([n if step else 1 for n, step in zip(x.shape, x.strides, strict=True)]), x.dtype
            )
            for role, x in self.views
        }


@dataclass(frozen=True)
class HostProblem:
    """Work that no captured graph can hold, and why: a copy between the device and the host, a node that
    ONNX Runtime runs, or a subgraph that is planned once its input shapes are known.

    A copy moves `nbytes`."""

    algorithm: Literal["to_host", "to_device", "onnxruntime", "subgraph"]
    reason: str | None = None
    nbytes: int = 0

    def operands(self) -> dict[str, Operand]:
        return {}


Problem = ConvProblem | PoolProblem | PackProblem | StridedProblem | HostProblem
