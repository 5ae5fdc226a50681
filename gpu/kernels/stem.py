"""Launches of the fused stem."""

import math
from dataclasses import dataclass

import numpy as np

from gpu.graph.tensors import Array
from gpu.kernels.launch import Chip, Launch, arithmetic, block_for, ceil_div, conv_launch
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem


@dataclass(frozen=True)
class Tiling:
    """A program takes `m` columns and `n` channels of the convolution, and `rows` rows of the pool."""

    m: int
    n: int
    rows: int


def pack_filters(filters: Array) -> Array:
    """From [K, 7, 7, C] to [7 rows, K, 4 channels, 8 taps], with the first tap zero."""
    return np.ascontiguousarray(
        np.pad(filters.transpose(1, 0, 3, 2), [(0, 0), (0, 0), (0, 4 - filters.shape[3]), (1, 0)])
    )


def candidates(problem: ConvProblem, chip: Chip) -> list[Launch]:
    """The most promising first. Bands are as tall as leaves one program for each place on the GPU."""
    if not problem.stem:
        return []
    y, tilings = problem.y, []
    for m, n, resident in (
        [(32, 32, 2)] if problem.precision is Precision.FP32 else [(64, 64, 2), (64, 32, 3)]
    ):
        columns = y.n * ceil_div(y.w, m // 2 - 1) * ceil_div(y.c, n)
        tilings.append(Tiling(m, n, ceil_div(y.h, max(1, resident * chip.multiprocessors // columns))))
    # Narrow tiles read the image twice, which pays only where the GPU has room for one row a program.
    tilings.sort(key=lambda tiling: (tiling.rows > 1, tiling.n if tiling.rows == 1 else -tiling.n))
    return list(dict.fromkeys(launch(problem, tiling) for tiling in tilings))


def launch(problem: ConvProblem, tiling: Tiling) -> Launch:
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
