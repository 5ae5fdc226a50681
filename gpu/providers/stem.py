"""The provider of the fused stems."""

import math
from dataclasses import dataclass

from gpu.kernels.fusions import InputZeroPoint, Int8Stem, Stem
from gpu.kernels.launch import Chip, Launch, arithmetic, block_for, ceil_div, conv_launch
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Trait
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
            "Y_PITCH": problem.pitch.y,
            "WIDTH_UNIT": width_unit,
            "BLOCK_M": tiling.m,
            "BLOCK_N": block_n,
        }
        | arithmetic(problem.math),
        rereads=True,
    )


def int8_launches(problem: ConvProblem, chip: Chip) -> list[Launch]:
    if not problem.has(Int8Stem):
        return []
    y = problem.y
    columns = y.n * ceil_div(y.w, 31) * ceil_div(y.c, 64)
    bands = (max(1, resident * chip.multiprocessors // columns) for resident in (2, 4))
    return list(dict.fromkeys(int8_launch(problem, ceil_div(y.h, count), 3) for count in bands))


def int8_launch(problem: ConvProblem, rows: int, stages: int) -> Launch:
    x, y, block_n = problem.x, problem.y, block_for(problem.y.c, 16, 64)
    return conv_launch(
        problem,
        f"stem_64x{block_n}_s{stages}_rows{rows}",
        ".stem.int8_stem",
        (y.n * ceil_div(y.w, 31) * ceil_div(y.h, rows), ceil_div(y.c, block_n)),
        {"height": x.h, "half_width": x.w // 2, "rows_each": rows},
        {"K": y.c, "Y_PITCH": problem.pitch.y, "BLOCK_M": 64, "BLOCK_N": block_n},
        stages=stages,
    )


PROVIDER = TritonConvProvider(launches, {Stem, Trait.PITCHED})
INT8_PROVIDER = TritonConvProvider(int8_launches, {Int8Stem, InputZeroPoint, Trait.INT8, Trait.PITCHED})
