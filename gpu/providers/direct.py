"""The provider of the direct 3×3 convolution."""

from dataclasses import dataclass, replace

from gpu.graph.ir import Window
from gpu.kernels.fusions import InputZeroPoint
from gpu.kernels.launch import Chip, Launch, arithmetic, block_for, ceil_div, conv_launch, min_depth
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
    """A few tilings, for images tall enough to pay for the two halo rows that each band reads."""
    x, y, is_fp32 = problem.x, problem.y, problem.math is Math.FP32
    if problem.window != WINDOW or x.h < 16:
        return []
    m, n = (32, 32) if is_fp32 else (64, block_for(y.c, 16, 64))
    c = block_for(x.c, min_depth(problem.math), 16 if is_fp32 else 128 // problem.math.itemsize)
    bank_bytes, row_bytes = 9 * c * n * problem.math.itemsize, 3 * m * c * problem.math.itemsize

    def resident(stages: int) -> int:
        return min(2, chip.shared_bytes // (bank_bytes + stages * row_bytes + (8 << 10)))

    def tiling(stages: int, blocks: int, rotate: bool) -> DirectTiling:
        columns = ceil_div(x.n * (x.w + rotate), m - 2 * rotate) * ceil_div(y.c, n)
        rows = ceil_div(x.h, max(1, blocks * chip.multiprocessors // columns))
        return DirectTiling(m, n, c, 4, stages, rows, rotate)

    # Rows are loaded ahead if the taps stay in shared memory.
    stages = max((3, 2), key=resident) if x.c <= c and not is_fp32 and resident(2) else 1
    tilings = [tiling(stages, max(1, resident(stages)), False), tiling(1, 2, True)]
    if _is_tf32_head(problem):
        tilings.insert(0, replace(tiling(2, 2, False), c=64))
    return [launch(problem, each) for each in tilings]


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


def _is_tf32_head(problem: ConvProblem) -> bool:
    """Whether so few filters leave shared memory for a block of twice the usual input channels."""
    return problem.math is Math.TF32 and problem.out_channels <= 16 and 32 < problem.x.c <= 64


def _is_bound_by_loads(problem: ConvProblem, chip: Chip) -> bool:
    """Whether a large image has so few filters that an implicit GEMM's time goes to reading it nine times."""
    fits_one_block = 32 < problem.x.c * problem.math.itemsize <= 128 or _is_tf32_head(problem)
    most = 64 if problem.math is Math.INT8 and problem.x.c <= 64 else 8
    return fits_one_block and problem.out_channels <= most and problem.x.pixels >= 512 * chip.multiprocessors


PROVIDER = TritonConvProvider(
    launches,
    {Trait.PITCHED, Trait.FORMULA, Trait.INT8, Trait.MIXED_TYPES, InputZeroPoint},
    _is_bound_by_loads,
)
