"""The provider of the direct 3×3 convolution."""

from dataclasses import dataclass

from gpu.graph.ir import Window
from gpu.kernels.launch import Chip, Launch, arithmetic, block_for, ceil_div, conv_launch
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Trait
from gpu.providers.interface import TritonConvProvider

WINDOW = Window((3, 3), pad_before=(1, 1), pad_after=(1, 1))


@dataclass(frozen=True)
class DirectTiling:
    """A block's share: `m` columns and `rows` rows of `n` output channels, `c` input channels a step."""

    m: int
    n: int
    c: int
    warps: int
    stages: int
    rows: int
    rotate: bool


def launches(problem: ConvProblem, chip: Chip) -> list[Launch]:
    """Two tilings, for images tall enough to pay for the two halo rows that each band reads."""
    x, y, is_fp32 = problem.x, problem.y, problem.math is Math.FP32
    if problem.window != WINDOW or x.h < 16:
        return []
    m, n = (32, 32) if is_fp32 else (64, block_for(y.c, 16, 64))
    c = block_for(x.c, 16, 16 if is_fp32 else 128 // problem.math.itemsize)
    bands = max(1, 2 * chip.multiprocessors // (ceil_div(x.n * (x.w + 1), m - 2) * ceil_div(y.c, n)))
    return [
        launch(problem, DirectTiling(m, n, c, 4, 1, ceil_div(x.h, bands), rotate)) for rotate in (False, True)
    ]


def launch(problem: ConvProblem, tiling: DirectTiling) -> Launch:
    x, y, edge = problem.x, problem.y, int(tiling.rotate)
    name = f"direct_{tiling.m}x{tiling.n}x{tiling.c}_w{tiling.warps}_s{tiling.stages}_rows{tiling.rows}"
    return conv_launch(
        problem,
        name + ("_rotate" if tiling.rotate else ""),
        ".direct.direct",
        (
            ceil_div(x.n * (x.w + edge), tiling.m - 2 * edge) * ceil_div(y.c, tiling.n),
            ceil_div(x.h, tiling.rows),
        ),
        {"images": x.n, "height": x.h, "width": x.w, "rows_each": tiling.rows},
        {
            "C": x.c,
            "K": y.c,
            "X_PITCH": problem.pitch.x,
            "RESIDUAL_PITCH": problem.pitch.residual,
            "Y_PITCH": problem.pitch.y,
            "ROTATE": tiling.rotate,
            "BLOCK_M": tiling.m,
            "BLOCK_N": tiling.n,
            "BLOCK_C": tiling.c,
        }
        | arithmetic(problem.math),
        tiling.warps,
        tiling.stages,
    )


def _is_bound_by_loads(problem: ConvProblem, chip: Chip) -> bool:
    """Whether a large image has so few filters that an implicit GEMM's time goes to reading it nine times."""
    fits_one_block = 32 < problem.x.c * problem.math.itemsize <= 128
    return fits_one_block and problem.out_channels <= 8 and problem.x.pixels >= 1024 * chip.multiprocessors


PROVIDER = TritonConvProvider(launches, {Trait.PITCHED, Trait.FORMULA}, _is_bound_by_loads)
