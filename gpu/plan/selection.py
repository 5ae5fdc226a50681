"""One shape's steps and kernels: the cheapest cover of its tasks, by rule or by measured time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gpu.errors import ModelError
from gpu.kernels.launch import Chip
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.fusion import cheapest_cover, options
from gpu.plan.limits import Limits
from gpu.plan.program import Choice
from gpu.plan.providers import only_choice
from gpu.plan.tasks import Lowered, Task
from gpu.plan.tuned import streaming_us

# What a step costs in a network beyond its time alone, where it follows itself and its code is cached.
_STEP_US = 0.5
Choose = Callable[[ConvProblem], Choice | None]


@dataclass(frozen=True)
class Selection:
    """One shape's steps, and the kernel for each of their problems."""

    lowered: Lowered
    tasks: Sequence[Task]
    choices: Mapping[Problem, Choice]


def by_rule(
    lowered: Lowered,
    chip: Chip,
    limits: Limits,
    choose: Choose,
    worth_fusing: Callable[[ConvProblem, Chip], bool],
) -> Selection:
    """The fewest steps, among the fusions that the rules allow. Only those steps' kernels are looked for."""

    def cost(task: Task) -> float:
        problem = task.problem
        if len(task.nodes) == 1 or not isinstance(problem, ConvProblem):
            return 1
        return 1 if worth_fusing(problem, chip) and choose(problem) else math.inf

    return _selection(lowered, chip, limits, choose, cost)


def by_time(lowered: Lowered, chip: Chip, limits: Limits, choose: Choose) -> Selection:
    def cost(task: Task) -> float:
        if not isinstance(task.problem, ConvProblem):
            return _STEP_US + streaming_us(task.problem)
        choice = choose(task.problem)
        return math.inf if choice is None or choice.time_us is None else _STEP_US + choice.time_us

    return _selection(lowered, chip, limits, choose, cost)


def _selection(
    lowered: Lowered, chip: Chip, limits: Limits, choose: Choose, cost: Callable[[Task], float]
) -> Selection:
    tasks, choices = cheapest_cover(options(lowered.tasks), cost), dict[Problem, Choice]()
    for task in tasks:
        problem = task.problem
        if problem in choices:
            continue
        if not (
            choice := choose(problem)
            if isinstance(problem, ConvProblem)
            else only_choice(problem, chip, limits)
        ):
            raise ModelError(
                f"no kernel is left for {task.main.name!r}; deny fewer, or see `convserve conv` for its shape"
            )
        choices[problem] = choice
    return Selection(lowered, tasks, choices)
