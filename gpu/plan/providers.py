"""The kernels that can be offered for a problem, beside cuDNN's."""

from collections.abc import Callable, Iterable, Iterator
from typing import assert_never

from gpu.graph.ir import MatMul
from gpu.kernels import (
    depthwise,
    direct,
    expansion,
    implicit_gemm,
    matvec,
    planar,
    problems,
    simple,
    stem,
    strided,
)
from gpu.kernels.launch import Chip, Launch
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, HostProblem, SimpleProblem
from gpu.plan.limits import Limits
from gpu.plan.program import Choice

# Each gives its launches for a problem, the most promising first, or none.
PROVIDERS: dict[str, Callable[[ConvProblem, Chip], Iterable[Launch]]] = {
    "stem": stem.candidates,
    "planar": planar.candidates,
    "depthwise": depthwise.candidates,
    "matvec": matvec.candidates,
    "implicit_gemm": implicit_gemm.candidates,
    "expansion": expansion.candidates,
    "direct": direct.candidates,
}
# cuDNN compiles each engine that has SiLU, for a third of a second. Smaller layers would not repay that.
_LEAST_SILU_OPERATIONS = 20e9


def launches(problem: ConvProblem, chip: Chip) -> Iterator[Launch]:
    return (launch for provide in PROVIDERS.values() for launch in provide(problem, chip))


def suits_cudnn(problem: ConvProblem) -> bool:
    if problem.extras - {"pitches"}:
        return False
    return problem.activation != "silu" or problem.operations >= _LEAST_SILU_OPERATIONS


def only_choice(problem: SimpleProblem | HostProblem, chip: Chip, limits: Limits) -> Choice:
    math = Precision.FP32
    match problem:
        case problems.HostProblem():
            return Choice("host", problem.algorithm, "")
        case problems.PackProblem():
            launch = simple.pack(problem)
        case problems.PoolProblem():
            launch = simple.pool(problem)
        case problems.StridedProblem():
            launch = strided.launch(problem, chip, limits.workspace_bytes)
            math = problem.precision if isinstance(problem.op, MatMul) else math
        case _:
            assert_never(problem)
    return Choice.of(launch, math.value)
