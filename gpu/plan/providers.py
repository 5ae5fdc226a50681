"""The kernels that can be offered for a problem, beside cuDNN's."""

from collections.abc import Callable
from typing import assert_never

from gpu.kernels import direct, expansion, implicit_gemm, problems, simple, stem
from gpu.kernels.launch import Chip, Launch
from gpu.kernels.problems import ConvProblem, SimpleProblem

# Each gives its launches for a problem, the most promising first, or none.
PROVIDERS: dict[str, Callable[[ConvProblem, Chip], list[Launch]]] = {
    "stem": stem.candidates,
    "implicit_gemm": implicit_gemm.candidates,
    "expansion": expansion.candidates,
    "direct": direct.candidates,
}


def launches(problem: ConvProblem, chip: Chip) -> list[Launch]:
    return [launch for provide in PROVIDERS.values() for launch in provide(problem, chip)]


def only_launch(problem: SimpleProblem) -> Launch:
    match problem:
        case problems.LayoutProblem():
            return simple.layout(problem)
        case problems.PointwiseProblem():
            return simple.pointwise(problem)
        case problems.PoolProblem():
            return simple.pool(problem)
        case problems.GlobalMeanProblem():
            return simple.global_mean(problem)
        case problems.SoftmaxProblem():
            return simple.softmax(problem)
        case _:
            assert_never(problem)
