"""Launches of the depthwise convolution."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpu.graph.tensors import VECTOR
from gpu.kernels.launch import (
    MOST_COUNTERS,
    Chip,
    Launch,
    block_for,
    ceil_div,
    conv_launch,
    image_sizes,
    window_constants,
)
from gpu.kernels.problems import ConvProblem, Operand

_SHORTLIST = 8
_MOST_UNROLLED_TAPS = 25


class Tiling(NamedTuple):
    """A program takes `turns` tiles of `lanes` columns, `rows` rows and `c` channels."""

    lanes: int
    c: int
    rows: int
    warps: int
    turns: int = 1


def candidates(problem: ConvProblem, chip: Chip) -> Iterator[Launch]:
    """The most promising first. One that needs no workspace is always among them."""
    if not problem.is_depthwise or problem.extras - {"depthwise", "scaled", "pitches", "formula", "averaged"}:
        return
    ranked = sorted(tilings(problem, chip), key=lambda tiling: _cost(problem, tiling, chip))
    alone = next(t for t in ranked if not problem.averaged or _parts(problem, t) == 1)
    for tiling in dict.fromkeys([*ranked[:_SHORTLIST], alone]):
        yield launch(problem, tiling)


def launch(problem: ConvProblem, tiling: Tiling) -> Launch:
    x, y, window, pitch = problem.x, problem.y, problem.window, problem.pitch
    unit, parts, chunks = math.gcd(x.c, VECTOR), _parts(problem, tiling), ceil_div(x.c, tiling.c)
    scratch = {}
    if problem.averaged and parts > 1:
        scratch = {"workspace": Operand((x.n, parts, x.c), "float32"), "arrivals": Operand((x.n, chunks), "int32")}
    units = {"c_units": x.c, "x_units": pitch.x, "residual_units": pitch.residual, "y_units": pitch.y}
    name = f"depthwise_{tiling.lanes}x{tiling.c}_rows{tiling.rows}_w{tiling.warps}"
    return conv_launch(
        problem,
        name + f"_turns{tiling.turns}" * (tiling.turns > 1),
        ".depthwise.depthwise",
        (parts * chunks, x.n),
        image_sizes(x, y, window) | {key: count // unit for key, count in units.items()} | {"turns": tiling.turns},
        {"UNIT": unit, "ROWS": tiling.rows, "BLOCK_P": tiling.lanes, "BLOCK_C": tiling.c}
        | {"UNROLL": window.size[1] if window.taps <= _MOST_UNROLLED_TAPS else 1}
        | window_constants(window),
        tiling.warps,
        scratch=scratch,
        rereads=True,
    )


def tilings(problem: ConvProblem, chip: Chip) -> Iterator[Tiling]:
    y, each = problem.y, 16 // problem.precision.itemsize
    tall = problem.window.dilation[0] == 1 and 1 < problem.window.size[0] <= 7
    for c in dict.fromkeys(block_for(y.c, 2, most) for most in (16, 32, 64)):
        for rows, per_thread, warps in ((1, each, 4), (2, each, 4), (2, each, 8), (4, each, 4), (7, 4, 4)):
            if rows > 1 and (not tall or rows > y.h):
                continue
            tiling = Tiling(32 * warps * per_thread // c, c, rows, warps)
            tiles, programs = _parts(problem, tiling), y.n * ceil_div(y.c, c)
            if not problem.averaged or programs <= MOST_COUNTERS:
                yield tiling
            if problem.averaged:
                yield tiling._replace(turns=tiles)


def _parts(problem: ConvProblem, tiling: Tiling) -> int:
    y = problem.y
    return ceil_div(ceil_div(y.h, tiling.rows) * y.w, tiling.lanes * tiling.turns)


def _cost(problem: ConvProblem, tiling: Tiling, chip: Chip) -> float:
    (taps_h, taps_w), parts = problem.window.size, _parts(problem, tiling)
    programs = parts * problem.y.n * ceil_div(problem.y.c, tiling.c)
    loads = taps_w * ((tiling.rows - 1) * problem.window.stride[0] + 2 * taps_h)
    work = tiling.turns * tiling.lanes * tiling.c * (1.5 * loads + tiling.rows * (taps_h * taps_w + 8))
    return ceil_div(programs, chip.multiprocessors) * work / 1.5e5 + 0.7 * tiling.turns + 1.5 * (problem.averaged and parts > 1)
