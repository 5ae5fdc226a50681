"""The graph: a few operators over tensors of one concrete shape each.

A node knows its tensors by role. Convolutions and pools take [N, C, H, W] stored as NHWC. The `Indexed`
operators take dense tensors, and every other operator takes any strides.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from gpu.graph.constants import FoldedGraph
from gpu.graph.formula import COPY, Formula, parse
from gpu.graph.host import OnnxNode
from gpu.graph.tensors import Array, Buffer, Dims, Tensor

Activation = Literal["none", "relu", "silu"] | Formula
Reduction = Literal["sum", "mean", "max", "min", "argmax"]
# The shape of each of a model's inputs, in their order.
InputShapes = tuple[Dims, ...]
# The reason of a `Host` node that has a kernel, and lacks only a shape.
DEPENDS_ON_DATA = "its input's shape depends on the data"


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


class Epilogue(NamedTuple):
    """`activation(x * scale + bias + residual)`, with one float64 scale and bias for each channel.

    A formula adds no residual. Its inputs are the sum, the residual if the node has one, and the `vectors`,
    which have one value for each channel.
    """

    scale: Array
    bias: Array
    activation: Activation = "none"
    vectors: tuple[Array, ...] = ()


class Prologue(NamedTuple):
    """A formula of x and of per-channel `vectors`, which is convolved in x's place."""

    formula: Formula
    vectors: tuple[Array, ...]


class Phases(NamedTuple):
    """How a convolution's channels, [down, across, channels], become the pixels of a larger image.
    Its first `top` rows and `left` columns are dropped."""

    down: int = 1
    across: int = 1
    top: int = 0
    left: int = 0


class WeightQuantization(NamedTuple):
    """The scale and the signed zero point of each 8-bit filter."""

    scale: Array
    zero_point: Array


@dataclass(frozen=True, eq=False)
class Conv:
    """A convolution. `weight` is [out channels, in channels of a group, height, width].

    It may also read a "residual", and a "gate", [N, C], that multiplies x. It may also write "mean_y",
    the mean of y over each image. If it `has_computed_weight`, it reads "w", and `weight` is only a shape.
    With a `weight_quantization`, the weights are numbers that 8 bits stand for.
    """

    weight: Array
    window: Window
    epilogue: Epilogue
    groups: int = 1
    has_computed_weight: bool = False
    prologue: Prologue | None = None
    phases: Phases | None = None
    weight_quantization: WeightQuantization | None = None

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)


@dataclass(frozen=True)
class Pool:
    """A pool. `mean` divides by the taps inside the image, and `padded_mean` counts the padding too."""

    kind: Literal["max", "mean", "padded_mean"]
    window: Window


@dataclass(frozen=True)
class Pack:
    """A copy of a row-major image of under four channels to NHWC with four. The added ones are zero."""


@dataclass(frozen=True)
class Map:
    """A formula of "x.0", "x.1" and so on, which have one shape, perhaps reduced along `axes`.

    With one axis and no `reduction`, the formula itself has reductions along it, such as `row_mean(x)`.
    """

    formula: Formula = COPY
    reduction: Reduction | None = None
    axes: Dims = ()


@dataclass(frozen=True)
class Softmax:
    axis: int
    log: bool = False


@dataclass(frozen=True)
class MatMul:
    """The product of "a" and "b", whose leading axes are alike."""


@dataclass(frozen=True)
class Attention:
    """softmax(formula("q" · "k", "x.0", …)) · "v", whose leading axes are alike. If it `zeroes_nan`, a row of
    the softmax that is NaN counts as 0."""

    formula: Formula
    zeroes_nan: bool


@dataclass(frozen=True)
class Sort:
    """One round of a stable sort of rows of `length` integers, into "y" and "y_indices": [rows, runs, kept].

    The first round sorts each run of FIRST_SPAN "keys". A later one merges each WAYS runs of "keys" and
    "indices", which came from a `span` of the row each. A run keeps only as many as y has room for.
    """

    FIRST_SPAN: ClassVar[int] = 128
    WAYS: ClassVar[int] = 8

    length: int
    span: int = 0


@dataclass(frozen=True)
class Scatter:
    """The rows of "x", with row `indices[i]` of "updates" applied to row `keys[i]`. The keys are sorted."""

    reduction: str


@dataclass(frozen=True)
class CumSum:
    """The running sum along the middle one of three axes."""

    exclusive: bool
    reverse: bool


@dataclass(frozen=True)
class NonMaxSuppression:
    """Those of each class's "candidates" whose "boxes" overlap no earlier one's. Lists end in -1."""

    iou_threshold: float


@dataclass(frozen=True)
class RoiAlign:
    """The mean or maximum of `samples` squared points in each of the "bins" of some "images" of "x"."""

    samples: int
    is_max: bool


@dataclass(frozen=True)
class Transfer:
    """A copy between a row-major tensor on the device and a value on the host, in either direction.

    If it `compacts`, the host gets a row for each element that is not negative: the element's place along
    all axes but the last, and its value.
    """

    compacts: bool = False


@dataclass(frozen=True, eq=False)
class Host:
    """An ONNX node that ONNX Runtime runs. Roles are its own names; `known` has its constant inputs."""

    node: OnnxNode
    known: Mapping[str, Array]
    reason: str


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Nodes that run on the device, and are planned when the shapes of their `varying` inputs are known.

    Roles are the names in `body`. It reads from the host and from the device, and writes to the host.
    The `shape_inputs` are computed from shapes alone, and are constants in each plan.
    """

    body: FoldedGraph
    varying: frozenset[str]
    shape_inputs: frozenset[str]


Indexed = Sort | Scatter | CumSum | NonMaxSuppression | RoiAlign
Op = Conv | Pool | Pack | Map | Softmax | MatMul | Attention | Indexed | Transfer | Host | Subgraph


class Node(NamedTuple):
    """An operator and its tensors by role. `name` is unique. `op_type` is that of its main ONNX node, and
    `origin` is that node's first output."""

    name: str
    op_type: str
    op: Op
    reads: Mapping[str, Tensor]
    writes: Mapping[str, Tensor]
    origin: str = ""

    @property
    def is_copy(self) -> bool:
        return isinstance(self.op, Map) and self.op.formula == COPY and not self.op.reduction

    @property
    def is_global_mean(self) -> bool:
        """Whether it is a mean over height and width, from one dense NHWC tensor to another."""
        if self.op != _GLOBAL_MEAN or self.writes["y"].ndim != 4:
            return False
        x, y = self.reads["x.0"], self.writes["y"]
        return x.pitch == y.pitch == x.shape[1]


_GLOBAL_MEAN = Map(COPY, "mean", (2, 3))


class IndexInput(NamedTuple):
    """A model input whose values a node uses as indices into an axis of this length."""

    name: str
    length: int
    node: str


@dataclass(frozen=True)
class Graph:
    """Nodes in order. The inputs and outputs are row-major in the model's own types, or on the host.

    Several nodes may each write a part of one buffer, as the inputs of a Concat do.
    """

    inputs: Mapping[str, Tensor]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Tensor]
    index_inputs: tuple[IndexInput, ...] = ()

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        return replace(self, nodes=tuple(nodes))

    def readers(self) -> dict[Buffer, list[Node]]:
        """The nodes that read each buffer, each listed once however many of its roles do."""
        return self._by_buffer("reads")

    def writers(self) -> dict[Buffer, list[Node]]:
        return self._by_buffer("writes")

    def _by_buffer(self, side: str) -> dict[Buffer, list[Node]]:
        found: dict[Buffer, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in getattr(node, side).values():
                nodes = found[tensor.buffer]
                if not nodes or nodes[-1] is not node:
                    nodes.append(node)
        return found


def as_formula(activation: Activation, residual: bool) -> Formula:
    if not isinstance(activation, str):
        return activation
    text = "x + r" if residual else "x"
    return parse(text if activation == "none" else f"{activation}({text})", ("x", "r")[: 1 + residual])


def as_activation(formula: Formula, residual: bool) -> Activation:
    """A formula by its name, if it has one. cuDNN knows those."""
    names: tuple[Activation, ...] = ("none", "relu", "silu")
    return next((name for name in names if as_formula(name, residual) == formula), formula)


def numbered(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """The roles of a `Map`'s inputs."""
    return {f"x.{index}": tensor for index, tensor in enumerate(tensors)}


def format_shapes(shapes: Iterable[Dims]) -> str:
    """Shapes as text, such as "8x3x224x224", with a comma between inputs."""
    return ",".join("x".join(map(str, dims)) for dims in shapes)
