"""From graph nodes to problems, with the tensors and weights that fill their roles."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import assert_never

from gpu.errors import InputError
from gpu.graph import ir
from gpu.graph.ir import Graph, Node, Shape
from gpu.graph.tensors import VECTOR, Buffer, Tensor
from gpu.kernels import problems
from gpu.kernels.precision import DTYPES, Precision
from gpu.kernels.problems import ConvProblem, Pitches, Problem
from gpu.plan.weights import ConvWeights, Weight, constant_weight

# The kernels index with 32 bits, and a tile may reach a little past the end of its tensor.
MOST_ELEMENTS = 2**31 - 2**24
# Groups are joined until they have this many channels, since tensor cores multiply no fewer as fast.
_JOINED_CHANNELS = 32
_THIN_DEPTH = 96


@dataclass(frozen=True)
class Task:
    """`main` is the node that it is named after. `nodes` names every graph node that it computes, and
    `convolutions` those of them that are one. A constant tensor's role is among the weights too."""

    main: Node
    problem: Problem
    tensors: Mapping[str, Tensor]
    weights: Mapping[str, Weight]
    nodes: tuple[str, ...]
    convolutions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lowered:
    """A graph's tasks, and the type that each buffer on the device is stored in."""

    graph: Graph
    tasks: tuple[Task, ...]
    dtypes: Mapping[Buffer, str]


def lower(graph: Graph, weights: ConvWeights) -> Lowered:
    """Raises InputError if a tensor is too large."""
    dtypes = _storage(graph, weights.precision)
    if (largest := max((buffer.size for buffer in dtypes), default=0)) > MOST_ELEMENTS:
        raise InputError(f"a tensor would have {largest:,} elements, and the most is {MOST_ELEMENTS:,}")
    is_mobile = any(isinstance(node.op, ir.Conv) and node.op.is_depthwise for node in graph.nodes)
    return Lowered(graph, tuple(_task(node, weights, dtypes, is_mobile) for node in graph.nodes), dtypes)


def _storage(graph: Graph, precision: Precision) -> dict[Buffer, str]:
    """What a convolution or a pool touches is as narrow as the precision, and so is a copy of that. Other
    floats stay float32, which keeps variances, softmax and decoded boxes clear of float16's limits."""
    dtypes = {x.buffer: x.buffer.dtype or "" for x in graph.inputs.values() if not x.buffer.host}
    narrow = set()
    for node in graph.nodes:
        buffers = [x.buffer for x in (*node.reads.values(), *node.writes.values()) if not x.buffer.host]
        dtypes.update((buffer, buffer.dtype or "") for buffer in buffers)
        if isinstance(node.op, ir.Conv | ir.Pool):
            narrow.update(buffers)
    for buffer, writers in graph.writers().items():
        if all(node.is_copy and node.reads["x.0"].buffer in narrow for node in writers) and not buffer.dtype:
            narrow.add(buffer)
    return {b: dtype or (precision.dtype if b in narrow else "float32") for b, dtype in dtypes.items()}


def _task(node: Node, conv_weights: ConvWeights, dtypes: Mapping[Buffer, str], is_mobile: bool) -> Task:
    precision, tensors = conv_weights.precision, {**node.reads, **node.writes}
    problem: Problem
    match op := node.op:
        case ir.Conv():
            kept = conv_weights.scale_to_keep(op)
            problem = _convolution(op, tensors, precision, scaled=kept is not None)
            if is_mobile and _is_sensitive(problem):
                problem = replace(problem, compensated=True)
            weights = conv_weights.of(node.name, op, problem, kept)
            return Task(node, problem, tensors, weights, (node.name,), (node.name,))
        case ir.Pool():
            x, y = tensors["x"], tensors["y"]
            problem = problems.PoolProblem(
                precision, Shape(*x.shape), Shape(*y.shape), op, x.pitch or 0, y.pitch or 0
            )
        case ir.Pack():
            problem = problems.PackProblem(precision, Shape(*tensors["x"].shape), dtypes[tensors["x"].buffer])
        case ir.Map() | ir.Softmax() | ir.MatMul():
            views = tuple(
                (role, problems.View(x.shape, x.strides, dtypes[x.buffer], _is_aligned(x, dtypes[x.buffer])))
                for role, x in tensors.items()
            )
            problem = problems.StridedProblem(precision, op, views)
        case ir.Transfer():
            problem = problems.HostProblem("to_host" if tensors["y"].buffer.host else "to_device")
        case ir.Host():
            problem = problems.HostProblem("onnxruntime", op.reason)
        case _:
            assert_never(op)
    tensors = {role: x for role, x in tensors.items() if not x.buffer.host}
    weights = {
        role: constant_weight(node.name, x.buffer.values, dtypes[x.buffer])
        for role, x in tensors.items()
        if x.buffer.values is not None
    }
    return Task(node, problem, tensors, weights, (node.name,))


def _convolution(
    op: ir.Conv, tensors: Mapping[str, Tensor], precision: Precision, scaled: bool
) -> ConvProblem:
    x, y, residual = tensors["x"], tensors["y"], tensors.get("residual")
    c, k = x.shape[1], y.shape[1]
    pitches = Pitches(x.pitch or 0, (residual.pitch or 0) if residual else k, y.pitch or 0)
    return ConvProblem(
        precision,
        Shape(*x.shape),
        k,
        op.window,
        residual is not None,
        op.epilogue.activation,
        scaled,
        groups=op.groups if op.is_depthwise else _joined_groups(op.groups, c),
        pitches=None if pitches == (c, k, k) else pitches,
        gated="gate" in tensors,
        averaged="mean_y" in tensors,
    )


def _is_sensitive(problem: ConvProblem) -> bool:
    """A network with depthwise convolutions passes all its signal through thin layers, whose few products do
    not average their rounding out, and through gates that scale whole channels. Neither is bound by
    arithmetic, so more products cost them little."""
    is_thin_or_gate = problem.depth <= _THIN_DEPTH or problem.x.pixels == problem.x.n
    return problem.precision is Precision.TF32 and is_thin_or_gate and not problem.is_depthwise


def _joined_groups(groups: int, channels: int) -> int:
    most = min(groups, channels // _JOINED_CHANNELS)
    return next((count for count in range(most, 1, -1) if groups % count == 0), 1)


def _is_aligned(x: Tensor, dtype: str) -> bool:
    return x.offset * DTYPES[dtype].itemsize % (2 * VECTOR) == 0
