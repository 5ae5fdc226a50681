"""The kinds of work that a convolution's kernel can do beside the convolution."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gpu.graph.formula import Formula
from gpu.graph.ir import Activation, Phases, Pool, Shape, Window
from gpu.graph.tensors import Array
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Fusion, Operand, nhwc

STEM_WINDOW = Window((7, 7), (2, 2), (3, 3), (3, 3))
STEM_POOL = Pool("max", Window((3, 3), (2, 2), (1, 1), (1, 1)))


@dataclass(frozen=True)
class Scale(Fusion):
    """A per-channel scale on the sums, for weights that would leave float16's range with it folded in."""

    key = "scaled"

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return {"scale": Operand((problem.out_channels,), "float32")}


@dataclass(frozen=True)
class InputZeroPoint(Fusion):
    """Padding of an 8-bit x with its zero point, which every element of "padding" holds."""

    key = "padding"
    BYTES: ClassVar[int] = 32 * 256

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return {"padding": Operand((self.BYTES,), "int8")}


@dataclass(frozen=True)
class WeightZeroPoint(Fusion):
    """A zero point for each 8-bit filter."""

    key = "weight_zero_point"

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return {"w_zero": Operand((problem.out_channels,), "int32")}


@dataclass(frozen=True)
class ComputedWeights(Fusion):
    """Filters that an earlier step writes. A kernel may load them only after `await_inputs`."""

    key = "computed_weights"


@dataclass(frozen=True)
class Gate(Fusion):
    """A product of x with one value for each image and channel, as in squeeze-excite."""

    key = "gated"

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return {"gate": nhwc(problem.x._replace(h=1, w=1), problem.types.x)}


@dataclass(frozen=True)
class InputFormula(Fusion):
    """A prologue: a formula of x and of per-channel constants, before a 1×1 convolution with no padding.

    With a planar input, it quantises x and its padding.
    """

    key = "prologue"
    formula: Formula

    def serialised(self) -> object:
        return serialised_activation(self.formula)

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        count = self.formula.inputs - 1
        return {"x_vectors": Operand((count, problem.x.c), "float32")} if count else {}


@dataclass(frozen=True)
class Interleave(Fusion):
    """The phases of a transposed convolution, stored as the pixels of an image of this height and width."""

    key = "interleave"
    phases: Phases
    height: int
    width: int

    def serialised(self) -> object:
        return [*self.phases, self.height, self.width]

    def output(self, y: Shape) -> Shape:
        return Shape(y.n, y.c // (self.phases.down * self.phases.across), self.height, self.width)


@dataclass(frozen=True)
class InputMean(Fusion):
    """A global average pool before a 1×1 convolution."""

    key = "mean"

    def output(self, y: Shape) -> Shape:
        return y._replace(h=1, w=1)

    def operations(self, problem: ConvProblem, count: int) -> int:
        return count // (problem.x.h * problem.x.w)


@dataclass(frozen=True)
class OutputMean(Fusion):
    """A global average pool of y, which gives the second output "mean_y"."""

    key = "averaged"

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return {"mean_y": nhwc(problem.y._replace(h=1, w=1), problem.types.y)}


@dataclass(frozen=True)
class OutputCast(Fusion):
    """The conversion of y to the type of the model output that it is."""

    key = "output_dtype"
    dtype: str

    def serialised(self) -> object:
        return self.dtype

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return {"y": nhwc(problem.y, self.dtype, problem.pitch.y)}


@dataclass(frozen=True)
class Shortcut(Fusion):
    """A 1×1 convolution of another tensor, computed in place of reading a residual."""

    key = "shortcut"
    x: Shape
    stride: int

    def serialised(self) -> object:
        return {"x": list(self.x), "stride": self.stride}

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        types, k = problem.types, problem.out_channels
        return {
            "shortcut_x": nhwc(self.x, types.x),
            "shortcut_w": Operand((k, 1, 1, self.x.c), types.w),
            "shortcut_bias": Operand((k,), types.bias),
        }

    def operations(self, problem: ConvProblem, count: int) -> int:
        return count + 2 * problem.y.size * self.x.c


@dataclass(frozen=True)
class QuantizedShortcut(Shortcut):
    """A shortcut in INT8. It has a scale of its own, and is the residual: in 8 bits if it `is_rounded`."""

    key = "quantized_shortcut"
    removes = ("residual",)
    is_rounded: bool = True

    def serialised(self) -> object:
        return [list(self.x), self.stride, self.is_rounded]

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return super().operands(problem) | {"shortcut_scale": Operand((problem.out_channels,), "float32")}


@dataclass(frozen=True)
class Chained(Fusion):
    """A 1×1 convolution of y, which gives the second output "chained_y"."""

    key = "chained"
    out_channels: int
    activation: Activation

    def serialised(self) -> object:
        return {"out_channels": self.out_channels, "activation": serialised_activation(self.activation)}

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        types, k = problem.types, self.out_channels
        return {
            "chained_w": Operand((k, 1, 1, problem.out_channels), types.w),
            "chained_bias": Operand((k,), types.bias),
            "chained_y": nhwc(problem.y._replace(c=k), types.y),
        } | ({"chained_scale": Operand((k,), "float32")} if problem.math is Math.INT8 else {})

    def operations(self, problem: ConvProblem, count: int) -> int:
        return count + 2 * problem.y.size * self.out_channels


@dataclass(frozen=True)
class PlanarInput(Fusion):
    """The conversion of an NCHW image of under four channels, such as the model's own input, to x."""

    key = "planar"
    channels: int
    dtype: str

    def serialised(self) -> object:
        return {"channels": self.channels, "dtype": self.dtype}

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return {"x": Operand(tuple(problem.x._replace(c=self.channels)), self.dtype)}

    def operations(self, problem: ConvProblem, count: int) -> int:
        return count // problem.x.c * self.channels


@dataclass(frozen=True)
class Stem(PlanarInput):
    """A ResNet's opening: a planar input, a convolution over STEM_WINDOW, and STEM_POOL after it."""

    key = "stem"

    def output(self, y: Shape) -> Shape:
        return STEM_POOL.window.output(y, y.c)

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return super().operands(problem) | {"w": Operand((7, problem.out_channels, 4, 8), problem.types.w)}

    @staticmethod
    def pack_filters(filters: Array) -> Array:
        """Reorders [K, 7, 7, C] to [7 rows, K, 4 channels, 8 taps], with the first tap zero."""
        widths = [(0, 0), (0, 0), (0, 4 - filters.shape[3]), (1, 0)]
        return np.ascontiguousarray(np.pad(filters.transpose(1, 0, 3, 2), widths))


@dataclass(frozen=True)
class Int8Stem(Fusion):
    """STEM_POOL after a convolution over STEM_WINDOW of four 8-bit channels. Its filters are 8×8, with a
    first row and a first column of zeros."""

    key = "int8_stem"

    def output(self, y: Shape) -> Shape:
        return STEM_POOL.window.output(y, y.c)

    def operands(self, problem: ConvProblem) -> dict[str, Operand]:
        return {"w": Operand((problem.out_channels, 8, 8, 4), "int8")}

    @staticmethod
    def pack_filters(filters: Array) -> Array:
        return np.pad(filters, [(0, 0), (1, 0), (1, 0), (0, 0)])


def serialised_activation(activation: Activation) -> object:
    """An activation in the plan store, as JSON."""
    if isinstance(activation, str):
        return activation
    return [activation.inputs, list(activation.numbers), [list(step) for step in activation.steps]]
