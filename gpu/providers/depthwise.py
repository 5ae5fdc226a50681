"""The provider of the depthwise convolution."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpu.graph.tensors import VECTOR
from gpu.kernels.fusions import ComputedWeights, InputZeroPoint, OutputMean, Scale
from gpu.kernels.launch import (
    MAX_COUNTERS,
    Chip,
    Launch,
    block_for,
    ceil_div,
    conv_launch,
    image_sizes,
    window_constants,
)
from gpu.kernels.problems import ConvProblem, Operand, Trait
from gpu.providers.interface import TritonConvProvider

_SHORTLIST = 6
# Unrolled, more loads than this are in flight together than there are registers for.
_MAX_UNROLLED_LOADS = 84


class DepthwiseTiling(NamedTuple):
    """A block's share of the output: `tiles` tiles of `lanes` columns, `rows` rows and `c` channels.
    Unless it is `unrolled`, the kernel loops over the filter's columns."""

    lanes: int
    c: int
    rows: int
    warps: int
    tiles: int = 1
    unrolled: bool = True


def launches(problem: ConvProblem, chip: Chip) -> Iterator[Launch]:
    """The best few tilings by estimated cost. One that needs no workspace is always among them."""
    if not problem.is_depthwise:
        return
    ranked = sorted(tilings(problem), key=lambda tiling: _cost(problem, tiling, chip))
    alone = next(t for t in ranked if not problem.has(OutputMean) or _parts(problem, t) == 1)
    looped = [tiling._replace(unrolled=False) for tiling in ranked[:3] if tiling.rows > 2]
    for tiling in dict.fromkeys([*_for_few_outputs(problem, chip), *ranked[:_SHORTLIST], *looped, alone]):
        yield launch(problem, tiling)


def _for_few_outputs(problem: ConvProblem, chip: Chip) -> list[DepthwiseTiling]:
    """The tilings for a large filter whose outputs do not fill the GPU. With two channels a thread, they have
    more blocks, and the registers to wait for all of their loads at once."""
    y, window = problem.y, problem.window
    is_large = window.taps > 25 and _is_tall(problem) and _loads(problem, 4) <= 2 * _MAX_UNROLLED_LOADS
    if not is_large or y.c < 32 or problem.math.itemsize == 1 or problem.has(OutputMean):
        return []
    most = 2 * chip.multiprocessors // (y.n * ceil_div(y.c, 32))
    listed = DepthwiseTiling(8, 32, 4, 4), DepthwiseTiling(8, 32, 7, 4, unrolled=False)
    return [tiling for tiling in listed if tiling.rows <= y.h and _parts(problem, tiling) <= most]


def launch(problem: ConvProblem, tiling: DepthwiseTiling) -> Launch:
    x, y, window, pitch = problem.x, problem.y, problem.window, problem.pitch
    unit, parts, chunks = math.gcd(x.c, VECTOR), _parts(problem, tiling), ceil_div(x.c, tiling.c)
    scratch = {}
    if problem.has(OutputMean) and parts > 1:
        scratch = {
            "workspace": Operand((x.n, parts, x.c), "float32"),
            "arrivals": Operand((x.n, chunks), "int32"),
        }
    units = {"c_units": x.c, "x_units": pitch.x, "residual_units": pitch.residual, "y_units": pitch.y}
    name = f"depthwise_{tiling.lanes}x{tiling.c}_rows{tiling.rows}_w{tiling.warps}"
    return conv_launch(
        problem,
        name + f"_turns{tiling.tiles}" * (tiling.tiles > 1) + "_loop" * (not tiling.unrolled),
        ".depthwise.depthwise",
        (parts * chunks, x.n),
        image_sizes(x, y, window)
        | {key: count // unit for key, count in units.items()}
        | {"tiles": tiling.tiles},
        {"UNIT": unit, "ROWS": tiling.rows, "BLOCK_P": tiling.lanes, "BLOCK_C": tiling.c}
        | {"UNROLL": window.size[1] if tiling.unrolled else 1}
        | window_constants(window),
        tiling.warps,
        scratch=scratch,
        rereads=True,
    )


def tilings(problem: ConvProblem) -> Iterator[DepthwiseTiling]:
    y, each = problem.y, 16 // max(2, problem.math.itemsize)
    few_taps, tall = problem.window.taps <= 25, _is_tall(problem)
    for c in dict.fromkeys(block_for(y.c, 2, largest) for largest in (16, 32, 64)):
        for rows, per_thread, warps in ((1, each, 4), (2, each, 4), (2, each, 8), (4, each, 4), (7, 4, 4)):
            if rows > 1 and (not tall or rows > y.h):
                continue
            unrolled = _loads(problem, rows) * per_thread <= 4 * _MAX_UNROLLED_LOADS or (
                rows < 4 and few_taps
            )
            tiling = DepthwiseTiling(32 * warps * per_thread // c, c, rows, warps, 1, unrolled)
            parts, programs = _parts(problem, tiling), y.n * ceil_div(y.c, c)
            if not problem.has(OutputMean) or programs <= MAX_COUNTERS:
                yield from (
                    tiling._replace(tiles=tiles)
                    for tiles in ((1, 2) if problem.has(OutputMean) and parts > 2 else (1,))
                )
            if problem.has(OutputMean):
                yield tiling._replace(tiles=parts)


def _is_tall(problem: ConvProblem) -> bool:
    """Whether neighbouring output rows share inputs, and few enough for a lane to hold."""
    return problem.window.dilation[0] == 1 and 1 < problem.window.size[0] <= 7


def _parts(problem: ConvProblem, tiling: DepthwiseTiling) -> int:
    y = problem.y
    return ceil_div(ceil_div(y.h, tiling.rows) * y.w, tiling.lanes * tiling.tiles)


def _loads(problem: ConvProblem, rows: int) -> int:
    """The loads of inputs and weights that one lane makes."""
    (taps_h, taps_w), stride = problem.window.size, problem.window.stride[0]
    return taps_w * ((rows - 1) * stride + 2 * taps_h)


def _cost(problem: ConvProblem, tiling: DepthwiseTiling, chip: Chip) -> float:
    """A rank for a tiling, not a time: the busiest multiprocessor's instructions and exposed latencies."""
    parts = _parts(problem, tiling)
    programs = ceil_div(parts * problem.y.n * ceil_div(problem.y.c, tiling.c), chip.multiprocessors)
    each = 1.5 * _loads(problem, tiling.rows) + tiling.rows * (problem.window.taps + 8)
    joining = 1.5 + 0.05 * programs if problem.has(OutputMean) and parts > 1 else 0
    return programs * tiling.tiles * tiling.lanes * tiling.c * each / 1.5e5 + 0.7 * tiling.tiles + joining


PROVIDER = TritonConvProvider(
    launches,
    {
        Trait.DEPTHWISE, Trait.PITCHED, Trait.FORMULA, Trait.INT8, Trait.MIXED_TYPES,
        Scale, OutputMean, ComputedWeights, InputZeroPoint,
    },
)  # fmt: skip
