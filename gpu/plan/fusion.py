"""Fusion across layers: which runs of neighbouring tasks can be one step, and the cheapest way to cover them.

A rule merges a task with the next one, or returns None. Rules apply again to their own results, so a
block's last convolution can take both its shortcut and the next block's first convolution.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from gpu.graph.ir import Window
from gpu.kernels import stem
from gpu.kernels.problems import (
    STEM_POOL,
    STEM_WINDOW,
    Chained,
    ConvProblem,
    GlobalMeanProblem,
    LayoutProblem,
    PoolProblem,
    Shortcut,
    Stem,
)
from gpu.plan.tasks import Task, Weight

_Value = TypeVar("_Value")


def shortcut_into_last_convolution(first: Task, second: Task, only_reader: bool) -> Task | None:
    a, b = first.problem, second.problem
    if not (isinstance(a, ConvProblem) and isinstance(b, ConvProblem) and only_reader):
        return None
    stride = a.window.stride[0]
    projects = a.window == Window(stride=(stride, stride)) and not a.residual and a.activation == "none"
    if a.extras or b.extras or not projects or second.tensors.get("residual") != first.tensors["y"]:
        return None
    tensors = {"x": second.tensors["x"], "y": second.tensors["y"], "shortcut_x": first.tensors["x"]}
    problem = replace(b, residual=False, shortcut=Shortcut(a.x, stride))
    weights = {**second.weights, **_prefixed("shortcut", first.weights)}
    return _joined(first, second, second, problem=problem, tensors=tensors, weights=weights)


def expansion_into_reduction(first: Task, second: Task, only_reader: bool) -> Task | None:
    a, b = first.problem, second.problem
    if not (isinstance(a, ConvProblem) and isinstance(b, ConvProblem) and a.is_pointwise and b.is_pointwise):
        return None
    if a.extras - {"shortcut"} or b.extras or b.residual or second.tensors["x"] != first.tensors["y"]:
        return None
    if max(a.x.c, b.out_channels) >= a.out_channels:
        return None
    problem = replace(a, chained=Chained(b.out_channels, b.activation))
    tensors = {**first.tensors, "chained_y": second.tensors["y"]}
    weights = {**first.weights, **_prefixed("chained", second.weights)}
    return _joined(first, second, first, problem=problem, tensors=tensors, weights=weights)


def mean_into_classifier(first: Task, second: Task, only_reader: bool) -> Task | None:
    a, b = first.problem, second.problem
    if not (isinstance(a, GlobalMeanProblem) and isinstance(b, ConvProblem) and only_reader):
        return None
    if not b.is_pointwise or b.residual:
        return None
    tensors = {**second.tensors, "x": first.tensors["x"]}
    return _joined(first, second, second, problem=replace(b, x=a.x, mean=True), tensors=tensors)


def classifier_into_output(first: Task, second: Task, only_reader: bool) -> Task | None:
    """With one pixel an image, NHWC is NCHW already."""
    a, b = first.problem, second.problem
    if not (isinstance(a, ConvProblem) and isinstance(b, LayoutProblem) and only_reader):
        return None
    if a.y.pixels != a.y.n or a.extras - {"mean", "scaled"}:
        return None
    tensors = {**first.tensors, "y": second.tensors["y"]}
    return _joined(first, second, first, problem=replace(a, output_dtype=b.planar_dtype), tensors=tensors)


RULES = (
    shortcut_into_last_convolution,
    expansion_into_reduction,
    mean_into_classifier,
    classifier_into_output,
)


def options(tasks: Sequence[Task]) -> list[list[Task]]:
    """For each task, every step that could start with it, the shortest first."""
    reads = Counter(tensor.id for task in tasks for role, tensor in task.tensors.items() if role != "y")

    def only_reader(first: Task, second: Task) -> bool:
        output = first.tensors["y"]
        return reads[output.id] == 1 and output in second.tensors.values()

    def starting_at(index: int) -> Iterator[Task]:
        task: Task | None = tasks[index]
        while task:
            yield task
            following = index + len(task.nodes)
            first, task = task, None
            for rule in RULES if following < len(tasks) else ():
                task = task or rule(first, tasks[following], only_reader(first, tasks[following]))
        three = tasks[index : index + 3]
        if len(three) == 3 and all(map(only_reader, three, three[1:])) and (fused := _whole_stem(*three)):
            yield fused

    return [list(starting_at(index)) for index in range(len(tasks))]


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


def _whole_stem(pack: Task, conv: Task, pool: Task) -> Task | None:
    a, b, c = pack.problem, conv.problem, pool.problem
    if not (isinstance(a, LayoutProblem) and isinstance(b, ConvProblem) and isinstance(c, PoolProblem)):
        return None
    if b.extras or b.residual or b.activation == "silu" or b.x.c > 4 or b.window != STEM_WINDOW:
        return None
    problem = replace(b, stem=Stem(a.planar.c, a.planar_dtype))
    if c.pool != STEM_POOL or c.y != problem.y:
        return None
    plain = conv.weights["w"]
    weights = {**conv.weights, "w": Weight(f"{plain.key}:stem", lambda: stem.pack_filters(plain.values()))}
    tensors = {"x": pack.tensors["x"], "y": pool.tensors["y"]}
    nodes = pack.nodes + conv.nodes + pool.nodes
    return replace(conv, problem=problem, tensors=tensors, weights=weights, nodes=nodes)


def _joined(first: Task, second: Task, main: Task, **changes: Any) -> Task:
    convolutions = first.convolutions + second.convolutions
    return replace(main, nodes=first.nodes + second.nodes, convolutions=convolutions, **changes)


def _prefixed(prefix: str, roles: Mapping[str, _Value]) -> dict[str, _Value]:
    return {f"{prefix}_{role}": value for role, value in roles.items()}
