"""Launches for the steps that are bound by memory and have one kernel each."""

from gpu.kernels.launch import Launch, block_for, ceil_div, describe, window_constants
from gpu.kernels.problems import (
    GlobalMeanProblem,
    LayoutProblem,
    PointwiseProblem,
    PoolProblem,
    SoftmaxProblem,
)


def layout(problem: LayoutProblem) -> Launch:
    shape = problem.planar
    block_c = block_for(problem.packed_channels, 1, 1024 if shape.h * shape.w == 1 else 32)
    block_p = block_for(shape.h * shape.w, 1, 2048 // block_c)
    return describe(
        "pack" if problem.pack else "unpack",
        ".layout.convert",
        (shape.n * ceil_div(shape.h * shape.w, block_p), ceil_div(problem.packed_channels, block_c)),
        problem.operands(),
        {"plane": shape.h * shape.w},
        {"C": shape.c, "PACKED_C": problem.packed_channels, "PACK": problem.pack}
        | {"BLOCK_P": block_p, "BLOCK_C": block_c},
    )


def pointwise(problem: PointwiseProblem) -> Launch:
    block_c = block_for(problem.x.c, 1, 128)
    block_p = 1024 // block_c
    return describe(
        "pointwise",
        ".pointwise.pointwise",
        (ceil_div(problem.x.pixels, block_p), ceil_div(problem.x.c, block_c)),
        problem.operands(),
        {"pixels": problem.x.pixels},
        {"C": problem.x.c, "ACTIVATION": problem.activation, "BLOCK_P": block_p, "BLOCK_C": block_c},
    )


def pool(problem: PoolProblem) -> Launch:
    x, y, window = problem.x, problem.y, problem.pool.window
    block_c = block_for(x.c, 1, 128)
    block_p = 1024 // block_c
    return describe(
        f"{problem.pool.kind}_pool",
        ".pool.pool",
        (ceil_div(y.pixels, block_p), ceil_div(x.c, block_c)),
        problem.operands(),
        {"pixels": y.pixels, "height": x.h, "width": x.w, "out_height": y.h, "out_width": y.w},
        {"C": x.c, "KIND": problem.pool.kind, "BLOCK_P": block_p, "BLOCK_C": block_c}
        | {"PAD_BOTTOM": window.pad_after[0], "PAD_RIGHT": window.pad_after[1]}
        | window_constants(window),
    )


def global_mean(problem: GlobalMeanProblem) -> Launch:
    x = problem.x
    block_c = block_for(x.c, 1, 64)
    return describe(
        "global_mean",
        ".pool.global_mean",
        (x.n, ceil_div(x.c, block_c)),
        problem.operands(),
        {"plane": x.h * x.w},
        {"C": x.c, "BLOCK_P": 4096 // block_c, "BLOCK_C": block_c},
    )


def softmax(problem: SoftmaxProblem) -> Launch:
    constants = {"C": problem.x.c, "BLOCK_C": block_for(problem.x.c, 32, 2048)}
    return describe("softmax", ".softmax.softmax", (problem.x.pixels,), problem.operands(), {}, constants)
