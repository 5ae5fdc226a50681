"""The provider of the fused stem."""

import math
from dataclasses import dataclass

from gpu.kernels.fusions import Stem
from gpu.kernels.launch import Chip, Launch, arithmetic, block_for, ceil_div, conv_launch
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem
from gpu.providers.interface import TritonConvProvider


@dataclass(frozen=True)
class StemTiling:
    """A block's share: `m` columns and `n` channels of the convolution, and `rows` rows of the pool."""

    m: int
    n: int
    rows: int


def launches(problem: ConvProblem, chip: Chip) -> list[Launch]:
    """Tilings whose bands of rows are just tall enough for all blocks to be resident at once."""
    if not problem.has(Stem):
        return []
    y, tilings = problem.y, []
    for m, n, resident in [(32, 32, 2)] if problem.math is Math.FP32 else [(64, 64, 2), (64, 32, 3)]:
        columns = y.n * ceil_div(y.w, m // 2 - 1) * ceil_div(y.c, n)
        tilings.append(StemTiling(m, n, ceil_div(y.h, max(1, resident * chip.multiprocessors // columns))))
    # Narrow tiles read the image twice, which pays only where the GPU has room for one row a program.
    tilings.sort(key=lambda tiling: (tiling.rows > 1, tiling.n if tiling.rows == 1 else -tiling.n))
    return list(dict.fromkeys(launch(problem, tiling) for tiling in tilings))


def launch(problem: ConvProblem, tiling: StemTiling) -> Launch:
    x, y, operands = problem.x, problem.y, problem.operands()
    width_unit, block_n = math.gcd(x.w, 2), block_for(y.c, 16, tiling.n)
    return conv_launch(
        problem,
        f"stem_{tiling.m}x{block_n}_rows{tiling.rows}",
        ".stem.stem",
        (y.n * ceil_div(y.w, tiling.m // 2 - 1) * ceil_div(y.h, tiling.rows), ceil_div(y.c, block_n)),
        {"height": x.h, "width_units": x.w // width_unit, "rows_each": tiling.rows},
        {
            "C": operands["x"].dims[1],
            "K": y.c,
            "WIDTH_UNIT": width_unit,
            "BLOCK_M": tiling.m,
            "BLOCK_N": block_n,
        }
        | arithmetic(problem.math),
        rereads=True,
    )


PROVIDER = TritonConvProvider(launches, {Stem})
