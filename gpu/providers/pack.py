"""The provider of the kernel that converts an NCHW image of few channels to NHWC with four."""

from gpu.kernels.launch import Constant, ceil_div, describe, numbers
from gpu.kernels.precision import Math
from gpu.kernels.problems import PackProblem
from gpu.providers.interface import Candidate, SingleKernelProvider, Target

_BLOCK_PIXELS = 512


def _candidate(problem: PackProblem, target: Target) -> Candidate:
    x = problem.x
    grid = (x.n * ceil_div(x.h * x.w, _BLOCK_PIXELS),)
    sizes = {"plane": x.h * x.w}
    constants: dict[str, Constant] = {"C": x.c, "BLOCK": _BLOCK_PIXELS}
    if problem.formula:
        sizes |= numbers("x_numbers", problem.formula)
        constants["X_STEPS"] = problem.formula.steps
    launch = describe("pack", ".layout.pack", grid, problem.operands(), sizes, constants)
    return Candidate.of(launch, Math.FP32)


PROVIDER = SingleKernelProvider(PackProblem, _candidate)
