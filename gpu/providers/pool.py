"""The provider of the pooling kernel."""

from gpu.kernels.launch import Constant, block_for, ceil_div, describe, image_sizes, numbers, window_constants
from gpu.kernels.precision import Math
from gpu.kernels.problems import PoolProblem
from gpu.providers.interface import Candidate, SingleKernelProvider, Target


def _candidate(problem: PoolProblem, target: Target) -> Candidate:
    x, y, window = problem.x, problem.y, problem.pool.window
    block_c = block_for(x.c, 1, 128)
    block_p = 1024 // block_c
    bottom, right = window.pad_after
    sizes = {"pixels": y.pixels, "pad_bottom": bottom, "pad_right": right} | image_sizes(x, y, window)
    constants: dict[str, Constant] = {"C": x.c, "X_PITCH": problem.x_pitch, "Y_PITCH": problem.y_pitch}
    if requantization := problem.requantization:
        sizes |= numbers("numbers", requantization.formula)
        sizes |= {} if requantization.zero_point is None else {"zero_point": requantization.zero_point}
        constants["STEPS"] = requantization.formula.steps
    launch = describe(
        f"{problem.pool.kind}_pool",
        ".pool.pool",
        (ceil_div(y.pixels, block_p), ceil_div(x.c, block_c)),
        problem.operands(),
        sizes,
        constants
        | {
            "KIND": problem.pool.kind,
            "BLOCK_P": block_p,
            "BLOCK_C": block_c,
            "UNROLL": window.taps if window.taps <= 25 else 9,
        }
        | window_constants(window),
        rereads=window.taps > 9,
    )
    return Candidate.of(launch, Math.FP32)


PROVIDER = SingleKernelProvider(PoolProblem, _candidate)
