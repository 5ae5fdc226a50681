"""The convolution that takes any shape and needs no workspace."""

from gpu.kernels.launch import Launch, block_for, ceil_div, describe, window_constants
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem


def plain(problem: ConvProblem) -> Launch:
    x, y = problem.x, problem.y
    block_m, block_n = 64, block_for(y.c, 16, 64)
    block_k = block_for(x.c * problem.window.taps, 16, 128 // problem.precision.itemsize)
    return describe(
        f"implicit_gemm_{block_m}x{block_n}x{block_k}",
        "implicit_gemm.implicit_gemm",
        (ceil_div(y.pixels, block_m) * ceil_div(y.c, block_n),),
        problem.operands(),
        {"pixels": y.pixels, "height": x.h, "width": x.w, "out_height": y.h, "out_width": y.w},
        {"C": x.c, "K": y.c, "ACTIVATION": problem.activation}
        | {"MATH": "tf32" if problem.precision is Precision.TF32 else "ieee"}
        | {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
        | window_constants(problem.window),
        stages=3,
    )
