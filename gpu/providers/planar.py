"""The provider of the convolution that reads a model's own NCHW input."""

from collections.abc import Iterator

from gpu.kernels.fusions import InputFormula, PlanarInput
from gpu.kernels.launch import (
    Chip,
    Launch,
    arithmetic,
    block_for,
    ceil_div,
    conv_launch,
    image_sizes,
    min_depth,
    window_constants,
)
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Trait
from gpu.providers.interface import TritonConvProvider

# Its loop over the depth is unrolled.
_MAX_DEPTH = 160


def launches(problem: ConvProblem, chip: Chip) -> Iterator[Launch]:
    planar = problem.fusion(PlanarInput)
    if planar and not problem.residual and planar.channels * problem.window.taps <= _MAX_DEPTH:
        wide = problem.y.pixels > 512 * chip.multiprocessors and problem.math is not Math.FP32
        yield from (launch(problem, m) for m in ((128, 64) if wide else (64, 128)))


def launch(problem: ConvProblem, block_m: int) -> Launch:
    x, y, window = problem.x, problem.y, problem.window
    channels, block_n = problem.operands()["x"].dims[1], block_for(y.c, 16, 64)
    return conv_launch(
        problem,
        f"planar_{block_m}x{block_n}",
        ".planar.planar",
        (ceil_div(y.pixels, block_m), ceil_div(y.c, block_n)),
        {"pixels": y.pixels} | image_sizes(x, y, window),
        {"C": channels, "K": y.c, "Y_PITCH": problem.pitch.y, "BLOCK_M": block_m, "BLOCK_N": block_n}
        | {"BLOCK_K": block_for(channels * window.taps, min_depth(problem.math), 32)}
        | window_constants(window)
        | arithmetic(problem.math),
        rereads=True,
    )


PROVIDER = TritonConvProvider(
    launches,
    {PlanarInput, Trait.FORMULA, Trait.PITCHED, Trait.TF32X3, Trait.INT8, Trait.MIXED_TYPES, InputFormula},
)
