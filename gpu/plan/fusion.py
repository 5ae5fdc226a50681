"""Fusion across layers: which runs of neighbouring tasks can be one step, and the cheapest way to cover them.

A rule merges a task with the next one, or returns None. Rules apply again to their own results, so a
block's last convolution can take both its shortcut and the next block's first convolution.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from gpu.graph.ir import Conv, Shape, Window
from gpu.kernels.fusions import (
    STEM_POOL,
    STEM_WINDOW,
    Chained,
    InputFormula,
    InputMean,
    InputZeroPoint,
    Int8Stem,
    OutputCast,
    PlanarInput,
    QuantizedShortcut,
    Scale,
    Shortcut,
    Stem,
)
from gpu.kernels.problems import ConvProblem, PackProblem, Pitches, PoolProblem, Trait
from gpu.plan.tasks import Task
from gpu.plan.weights import Weight

_Value = TypeVar("_Value")
# The features that change neither what a step reads nor what it writes.
_ARITHMETIC = {Trait.FORMULA, Trait.TF32X3, Trait.INT8}


def shortcut_into_last_convolution(first: Task, second: Task, only_reader: bool) -> Task | None:
    a, b = first.problem, second.problem
    if not (isinstance(a, ConvProblem) and isinstance(b, ConvProblem) and only_reader):
        return None
    stride = a.window.stride[0]
    projects = a.window == Window(stride=(stride, stride)) and not a.residual and a.activation == "none"
    if a.types != b.types or not projects or second.tensors.get("residual") != first.tensors["y"]:
        return None
    if not a.features and not b.features:
        problem = replace(b, residual=False).fusing(Shortcut(a.x, stride))
    elif a.features == b.features - {Trait.FORMULA} == {Trait.INT8}:
        # A quantised file's own rounding is kept.
        is_rounded = isinstance(first.main.op, Conv) and first.main.op.weight_quantization is not None
        problem = b.fusing(QuantizedShortcut(a.x, stride, is_rounded))
    else:
        return None
    tensors = {"x": second.tensors["x"], "y": second.tensors["y"], "shortcut_x": first.tensors["x"]}
    weights = {**second.weights, **_prefixed("shortcut", first.weights)}
    return _joined(first, second, second, problem=problem, tensors=tensors, weights=weights)


def expansion_into_reduction(first: Task, second: Task, only_reader: bool) -> Task | None:
    a, b = first.problem, second.problem
    if not (isinstance(a, ConvProblem) and isinstance(b, ConvProblem) and a.is_pointwise and b.is_pointwise):
        return None
    if (
        a.features - {Shortcut, QuantizedShortcut, Trait.FORMULA, Trait.INT8}
        or max(a.x.c, b.out_channels) >= a.out_channels
    ):
        return None
    return _chained(first, second, a, b)


def squeeze_into_excite(first: Task, second: Task, only_reader: bool) -> Task | None:
    """Chains two layers of one pixel an image that have few channels between them."""
    a, b = first.problem, second.problem
    if not (isinstance(a, ConvProblem) and isinstance(b, ConvProblem) and a.is_pointwise and b.is_pointwise):
        return None
    if a.x.pixels > a.x.n or a.out_channels >= a.x.c or a.residual:
        return None
    return None if a.features - _ARITHMETIC else _chained(first, second, a, b)


def mean_into_classifier(first: Task, second: Task, only_reader: bool) -> Task | None:
    b = second.problem
    if not (first.main.is_global_mean and isinstance(b, ConvProblem) and only_reader):
        return None
    if (
        not b.is_pointwise
        or b.residual
        or b.features - _ARITHMETIC - {Scale}
        or second.tensors["x"] != first.tensors["y"]
    ):
        return None
    if first.problem.operands()["x.0"].dtype != b.types.x:
        return None
    x = first.tensors["x.0"]
    problem = replace(b, x=Shape(*x.shape)).fusing(InputMean())
    return _joined(first, second, second, problem=problem, tensors={**second.tensors, "x": x})


def classifier_into_output(first: Task, second: Task, only_reader: bool) -> Task | None:
    """Writes a model output directly. With one pixel an image, NHWC is row-major already."""
    a = first.problem
    if not (isinstance(a, ConvProblem) and second.main.is_copy and only_reader):
        return None
    x, y = second.tensors["x.0"], second.tensors["y"]
    if a.y.pixels != a.y.n or a.features - _ARITHMETIC - {InputMean, Scale} or not y.buffer.dtype:
        return None
    if not (x.is_row_major and y.is_row_major and x.size == a.y.size):
        return None
    problem = a.fusing(OutputCast(y.buffer.dtype))
    return _joined(first, second, first, problem=problem, tensors={**first.tensors, "y": y})


def input_into_first_convolution(first: Task, second: Task, only_reader: bool) -> Task | None:
    a, b = first.problem, second.problem
    if not (isinstance(a, PackProblem) and isinstance(b, ConvProblem) and only_reader):
        return None
    problem, weights = b.fusing(PlanarInput(a.x.c, a.x_dtype)), dict(second.weights)
    if a.formula:
        # The padding is then quantised with the image.
        kept = tuple(fusion for fusion in problem.fusions if fusion != InputZeroPoint())
        problem = replace(problem, fusions=kept).fusing(InputFormula(a.formula))
        weights.pop("padding", None)
    tensors, sizes = {**second.tensors, "x": first.tensors["x"]}, {**first.sizes, **second.sizes}
    return _joined(first, second, second, problem=problem, tensors=tensors, weights=weights, sizes=sizes)


def pool_into_stem(first: Task, second: Task, only_reader: bool) -> Task | None:
    a, b = first.problem, second.problem
    if not (isinstance(a, ConvProblem) and isinstance(b, PoolProblem) and only_reader):
        return None
    if a.residual or a.activation == "silu" or a.window != STEM_WINDOW or b.pool != STEM_POOL:
        return None
    stem: Stem | Int8Stem
    if (planar := a.fusion(PlanarInput)) and a.features == {PlanarInput} and not b.requantization:
        stem = Stem(planar.channels, planar.dtype)
    elif _is_int8_stem(first, a, b):
        stem = Int8Stem()
    else:
        return None
    pitches = None if b.y_pitch == b.y.c else Pitches(a.x.c, b.y.c, b.y_pitch)
    others = tuple(fusion for fusion in a.fusions if fusion != planar)
    problem = replace(a, fusions=others, pitches=pitches).fusing(stem)
    if b.y != problem.y or second.tensors["x"] != first.tensors["y"]:
        return None
    plain = first.weights["w"]
    packed = Weight(
        (plain.key, "stem"), problem.operands()["w"].nbytes, lambda: stem.pack_filters(plain.values())
    )
    tensors, weights = {"x": first.tensors["x"], "y": second.tensors["y"]}, {**first.weights, "w": packed}
    return _joined(first, second, first, problem=problem, tensors=tensors, weights=weights)


RULES = (
    shortcut_into_last_convolution,
    expansion_into_reduction,
    squeeze_into_excite,
    mean_into_classifier,
    classifier_into_output,
    input_into_first_convolution,
    pool_into_stem,
)


def fusion_options(tasks: Sequence[Task]) -> list[list[Task]]:
    """For each task, every step that could start with it, the shortest first."""
    reads = Counter(x.buffer for task in tasks for x in task.main.reads.values())

    def starting_at(index: int) -> Iterator[Task]:
        task: Task | None = tasks[index]
        while task:
            yield task
            following = index + len(task.nodes)
            if following == len(tasks) or "y" not in task.tensors:
                return
            first, second, buffer, task = task, tasks[following], task.tensors["y"].buffer, None
            only_reader = reads[buffer] == 1 and any(x.buffer is buffer for x in second.main.reads.values())
            for rule in RULES:
                task = task or rule(first, second, only_reader)

    return [list(starting_at(index)) for index in range(len(tasks))]


def convolution_problems(options: Iterable[Sequence[Task]]) -> list[ConvProblem]:
    """The problem of every convolution, fused or not, that some cover could use."""
    return [task.problem for starts in options for task in starts if isinstance(task.problem, ConvProblem)]


def cheapest_cover(choices: Sequence[Sequence[Task]], cost: Callable[[Task], float]) -> list[Task]:
    """The steps, in order, that do every task once at the least total cost."""
    best: list[tuple[float, Task | None]] = [(0.0, None)] * (len(choices) + 1)
    for index in reversed(range(len(choices))):
        totals = [(cost(task) + best[index + len(task.nodes)][0], task) for task in choices[index]]
        best[index] = min(totals, key=lambda total: total[0])
    steps, index = [], 0
    while task := best[index][1]:
        steps.append(task)
        index += len(task.nodes)
    return steps


def _is_int8_stem(first: Task, a: ConvProblem, b: PoolProblem) -> bool:
    if a.features - {InputZeroPoint} != {Trait.INT8} or a.x.c != 4 or a.x.w % 2:
        return False
    is_rising = isinstance(first.main.op, Conv) and bool((first.main.op.epilogue.scale > 0).all())
    return is_rising and bool(b.requantization and b.requantization.keeps_scale)


def _chained(first: Task, second: Task, a: ConvProblem, b: ConvProblem) -> Task | None:
    if a.types != b.types or b.features - _ARITHMETIC:
        return None
    if b.residual or b.vectors or second.tensors["x"] != first.tensors["y"]:
        return None
    problem = a.fusing(Chained(b.out_channels, b.activation))
    tensors = {**first.tensors, "chained_y": second.tensors["y"]}
    weights = {**first.weights, **_prefixed("chained", second.weights)}
    sizes = {**first.sizes, **_prefixed("chained", second.sizes)}
    return _joined(first, second, first, problem=problem, tensors=tensors, weights=weights, sizes=sizes)


def _joined(first: Task, second: Task, main: Task, **changes: Any) -> Task:
    convolutions = first.convolutions + second.convolutions
    return replace(main, nodes=first.nodes + second.nodes, convolutions=convolutions, **changes)


def _prefixed(prefix: str, roles: Mapping[str, _Value]) -> dict[str, _Value]:
    return {f"{prefix}_{role}": value for role, value in roles.items()}
