"""Launches for the NHWC steps that are bound by memory and have one kernel each."""

from gpu.kernels.launch import Launch, block_for, ceil_div, describe, image_sizes, window_constants
from gpu.kernels.problems import PackProblem, PoolProblem

_PACKED_PIXELS = 512


def pack(problem: PackProblem) -> Launch:
    x = problem.x
    grid = (x.n * ceil_div(x.h * x.w, _PACKED_PIXELS),)
    constants = {"C": x.c, "BLOCK": _PACKED_PIXELS}
    return describe("pack", ".layout.pack", grid, problem.operands(), {"plane": x.h * x.w}, constants)


def pool(problem: PoolProblem) -> Launch:
    x, y, window = problem.x, problem.y, problem.pool.window
    block_c = block_for(x.c, 1, 128)
    block_p = 1024 // block_c
    bottom, right = window.pad_after
    return describe(
        f"{problem.pool.kind}_pool",
        ".pool.pool",
        (ceil_div(y.pixels, block_p), ceil_div(x.c, block_c)),
        problem.operands(),
        {"pixels": y.pixels, "pad_bottom": bottom, "pad_right": right} | image_sizes(x, y, window),
        {"C": x.c, "X_PITCH": problem.x_pitch, "Y_PITCH": problem.y_pitch, "KIND": problem.pool.kind}
        | {"BLOCK_P": block_p, "BLOCK_C": block_c, "UNROLL": window.taps if window.taps <= 25 else 9}
        | window_constants(window),
        rereads=window.taps > 9,
    )
