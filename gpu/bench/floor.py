"""The time below which a program cannot run on an H100 SXM, whatever its kernels."""

from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.program import Program

# NVIDIA's datasheet: dense rates, and the bandwidth of its HBM3.
_OPERATIONS_PER_US = {
    Math.FP32: 67e6,
    Math.TF32: 494e6,
    Math.TF32X3: 494e6,
    Math.FP16: 989e6,
    Math.BF16: 989e6,
    Math.INT8: 1979e6,
}
_BYTES_PER_US = 3.35e6
_L2_BYTES = 50 << 20


def floor_us(program: Program) -> float:
    """The sum over the steps of the time for its arithmetic, or for its bytes beyond the L2's size."""
    return sum(_step_floor_us(step.problem) for step in program.steps)


def _step_floor_us(problem: Problem) -> float:
    nbytes = sum(operand.nbytes for operand in problem.operands().values())
    arithmetic_us = (
        problem.operations / _OPERATIONS_PER_US[problem.math] if isinstance(problem, ConvProblem) else 0
    )
    return max(arithmetic_us, (nbytes - _L2_BYTES) / _BYTES_PER_US)
