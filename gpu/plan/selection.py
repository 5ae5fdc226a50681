"""One batch size's steps and kernels: the cheapest cover of its tasks, by rule or by measured time."""

import math
from collections.abc import Callable, Sequence

from gpu.errors import ModelError
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.fusion import cheapest_cover
from gpu.plan.planner import Selection
from gpu.plan.program import Choice
from gpu.plan.providers import only_launch
from gpu.plan.tasks import Task
from gpu.plan.tuned import streaming_us

# What a step costs in a network beyond its time alone, where it follows itself and its code is cached.
_STEP_US = 0.5
Choose = Callable[[ConvProblem], Choice | None]


def by_rule(
    options: Sequence[Sequence[Task]], choose: Choose, worth_fusing: Callable[[ConvProblem], bool]
) -> Selection:
    """The fewest steps, among the fusions that the rules allow. Only those steps' kernels are looked for."""

    def cost(task: Task) -> float:
        problem = task.problem
        if len(task.nodes) == 1 or not isinstance(problem, ConvProblem):
            return 1
        return 1 if worth_fusing(problem) and choose(problem) else math.inf

    return _selection(cheapest_cover(options, cost), choose)


def by_time(options: Sequence[Sequence[Task]], choose: Choose) -> Selection:
    def cost(task: Task) -> float:
        if not isinstance(task.problem, ConvProblem):
            return _STEP_US + streaming_us(task.problem)
        choice = choose(task.problem)
        return math.inf if choice is None or choice.time_us is None else _STEP_US + choice.time_us

    return _selection(cheapest_cover(options, cost), choose)


def _selection(tasks: Sequence[Task], choose: Choose) -> Selection:
    choices: dict[Problem, Choice] = {}
    for task in tasks:
        problem = task.problem
        if not isinstance(problem, ConvProblem):
            choices[problem] = Choice.of(only_launch(problem), Precision.FP32.value)
        elif choice := choose(problem):
            choices[problem] = choice
        else:
            raise ModelError(
                f"no kernel is left for {task.name!r}; deny fewer, or see `convserve conv` for its shape"
            )
    return Selection(tasks, choices)
