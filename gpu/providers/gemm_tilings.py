"""The tilings of the implicit GEMM, and their order of promise for a problem."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from gpu.graph.ir import as_formula
from gpu.kernels.fusions import Gate, InputFormula, InputMean, Shortcut
from gpu.kernels.launch import MAX_COUNTERS, Chip, block_for, ceil_div, min_depth
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem

MAX_SPLITS = 8


class GemmTiling(NamedTuple):
    """A GEMM tile of `m` by `n`, `k` deep a step, with the depth cut into `splits` (split-K).

    `early` lets the next kernel start sooner, which hides its launch but may crowd its blocks together.
    A `flat` step runs across taps, for channels that would leave much of it empty.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1
    early: bool = False
    flat: bool = False


# For 16-bit operands; with 32 bits, k is halved, and with 8 it is doubled.
# The first two are for a classifier's few rows.
_TILINGS = (
    GemmTiling(16, 32, 128, 4, 6), GemmTiling(32, 32, 128, 4, 6),
    GemmTiling(64, 16, 64, 4, 8), GemmTiling(64, 32, 64, 4, 6), GemmTiling(64, 32, 128, 4, 4),
    GemmTiling(64, 64, 64, 4, 2), GemmTiling(64, 64, 64, 4, 4), GemmTiling(64, 64, 64, 4, 6),
    GemmTiling(64, 128, 64, 4, 4), GemmTiling(64, 128, 64, 8, 6), GemmTiling(128, 64, 64, 4, 3),
    GemmTiling(128, 128, 64, 8, 3), GemmTiling(128, 128, 64, 8, 5),
    GemmTiling(64, 128, 64, 4, 2), GemmTiling(128, 32, 64, 4, 2), GemmTiling(128, 32, 64, 4, 3),
    GemmTiling(128, 64, 64, 4, 2),
)  # fmt: skip
# Without tensor cores each thread multiplies its own elements, and a deep tile only slows the compiler.
_FP32_TILINGS = (GemmTiling(32, 32, 32, 4, 3), GemmTiling(64, 64, 32, 4, 3), GemmTiling(128, 64, 32, 8, 3))
_TF32_TILINGS = (
    GemmTiling(64, 32, 64, 4, 4), GemmTiling(64, 32, 128, 4, 4),
    GemmTiling(64, 64, 64, 4, 3), GemmTiling(64, 64, 64, 4, 4), GemmTiling(64, 64, 64, 4, 6),
    GemmTiling(64, 128, 64, 4, 3), GemmTiling(64, 128, 64, 4, 4),
    GemmTiling(128, 32, 64, 4, 3), GemmTiling(128, 64, 64, 4, 3), GemmTiling(128, 128, 64, 4, 3),
)  # fmt: skip
_SPLITS = (1, 2, 3, 4, 6, MAX_SPLITS)
_SHORTLIST = 6


class _Share(NamedTuple):
    """What the busiest multiprocessor does with a tiling: `programs` of `iterations` steps, in `waves`."""

    tiling: GemmTiling
    programs: int
    iterations: int
    waves: int
    shared_bytes: int


def shortlist(problem: ConvProblem, chip: Chip) -> list[GemmTiling]:
    """The best few tilings by estimated cost. One that needs no workspace is always among them."""
    shares = _shares(problem, chip, _FP32_TILINGS if problem.math is Math.FP32 else _TILINGS)
    if not (ranked := [share.tiling for share in sorted(shares, key=partial(_cost, problem))]):
        return []
    first = _for_tf32(problem, ranked[0], chip)
    ranked = [*_for_many_tiles(problem, ranked[0], chip), *ranked]
    unsplit = [tiling for tiling in ranked if tiling.splits == 1]
    return list(dict.fromkeys(first + ranked[:_SHORTLIST] + unsplit[:1]))


def _cost(problem: ConvProblem, share: _Share) -> float:
    """A tiling's rank. The coefficients were fitted on an H100, and predict no time."""
    (m, n, depth, _, stages, splits), itemsize = share.tiling[:6], problem.math.itemsize
    loaded_bytes = share.programs * share.iterations * (min(m, problem.x.pixels) + n) * depth * itemsize
    stored_bytes = share.programs * m * n * itemsize * (1 + problem.residual)
    waiting = share.waves * (1.19 + 0.48 * share.iterations / (stages - 1))
    joining = 2.7 + 25e-6 * splits * m * n * 4 if splits > 1 else 0
    return 41e-6 * loaded_bytes + 127e-6 * stored_bytes + 23e-6 * share.shared_bytes + waiting + joining


def _for_tf32(problem: ConvProblem, cheapest: GemmTiling, chip: Chip) -> list[GemmTiling]:
    """The two best tilings of a dense layer of middling size in TF32, by a cost that was fitted on Hopper.
    The input is rounded in registers and each product is waited for, so two small blocks beat a large one."""
    is_dense = problem.groups == 1 and problem.x.c >= 32 and not (problem.has(InputMean) or problem.has(Gate))
    tiles = count_tiles(problem, cheapest._replace(m=64, n=128))
    is_middling = cheapest.m >= 64 and cheapest.n > 16 and tiles <= 8 * chip.multiprocessors
    if chip.arch != 90 or problem.math is not Math.TF32 or not (is_dense and is_middling):
        return []

    def cost(share: _Share) -> float:
        m, n, depth, _, stages, splits = share.tiling[:6]
        products = share.programs * share.iterations * m * depth * (27.6e-6 + 0.49e-6 * n)
        stores = 178e-6 * share.programs * m * n * (1 + problem.residual)
        waiting = share.waves * (1.5 + 0.3 * share.iterations / (stages - 1))
        return products + stores + 15e-6 * share.shared_bytes + waiting + 1.4 * (splits > 1)

    return [share.tiling for share in sorted(_shares(problem, chip, _TF32_TILINGS), key=cost)[:2]]


def _for_many_tiles(problem: ConvProblem, cheapest: GemmTiling, chip: Chip) -> list[GemmTiling]:
    """The tilings that beat the cost's choice where tiles fill the GPU, the best first.

    A block of eight warps has a multiprocessor to itself once it needs over 128 registers. Nothing then hides
    its waits, and Triton waits for each product of 8-bit operands or of operands in registers.
    """
    pixels, k, is_16_bit = (
        problem.sums.pixels,
        problem.out_channels // problem.groups,
        problem.math.itemsize == 2,
    )
    if chip.arch != 90 or problem.math is Math.FP32 or problem.has(InputMean) or cheapest.splits > 1:
        return []
    if 16 < k <= 32 and is_16_bit and problem.window.taps > 1 and pixels >= 7 * 128 * chip.multiprocessors:
        return [cheapest._replace(m=256, warps=8, stages=3)]
    if k <= 64 or ceil_div(pixels, 64) * ceil_div(k, 128) * problem.groups < 1.4 * chip.multiprocessors:
        return []
    is_shallow = problem.math is Math.INT8 and problem.depth <= 256
    depth = min(cheapest.k, 128 // problem.math.itemsize)
    small = GemmTiling(64, 128, depth, 4, 2 if is_shallow else 3, flat=cheapest.flat)
    large = small._replace(m=128, stages=3)
    has_more_operands = problem.has(InputFormula) or (is_16_bit and problem.has(Shortcut))
    if problem.has(Gate):
        return [large, small] if is_16_bit and problem.x.h * problem.x.w >= 192 else [cheapest, small]
    if has_more_operands or (problem.math is Math.INT8 and problem.residual):
        return (
            [large, small] if ceil_div(pixels, 128) * ceil_div(k, 128) >= chip.multiprocessors else [cheapest]
        )
    has_long_epilogue = len(as_formula(problem.activation, problem.residual).steps) > 3
    return [small, large] if has_long_epilogue or not is_16_bit else [cheapest, large, small]


def _shares(problem: ConvProblem, chip: Chip, listed: tuple[GemmTiling, ...]) -> Iterator[_Share]:
    """Each of the listed tilings that fits, with each useful number of splits."""
    x, shortcut, itemsize = problem.x, problem.fusion(Shortcut), problem.math.itemsize
    c, k = x.c // problem.groups, problem.out_channels // problem.groups
    shortcut_c = shortcut.x.c if shortcut else 0
    rows = x.h * x.w if problem.has(InputMean) or problem.has(Gate) else problem.sums.pixels
    for tiling, steps in _fitted(listed, problem.math, c, k, problem.window.taps, shortcut_c):
        m, n, depth, warps, stages = tiling[:5]
        shared_bytes = stages * (m + n) * depth * itemsize
        # A mean needs its image in one tile. Under 64 rows, a tile cannot use Hopper's fast instructions.
        must_cover = problem.has(InputMean) or (m < 64 and problem.math is not Math.FP32)
        if (must_cover and rows > m) or m > max(64, 2 * rows) or shared_bytes > chip.shared_bytes:
            continue
        tiles = count_tiles(problem, tiling)
        together = max(1, min(chip.shared_bytes // shared_bytes, 65536 // (3 * m * n // 2 + 1024 * warps)))
        for splits in _SPLITS:
            # Splitting is only to fill a GPU that the tiles alone leave idle.
            idle = tiles * splits <= min(2 * chip.multiprocessors, MAX_COUNTERS)
            if splits > 1 and not (idle and m * n <= 64 * 64 and steps >= 2 * splits):
                break
            programs = ceil_div(tiles * splits, chip.multiprocessors)
            split = tiling._replace(splits=splits) if splits > 1 else tiling
            yield _Share(split, programs, ceil_div(steps, splits), ceil_div(programs, together), shared_bytes)


@lru_cache(4096)
def _fitted(
    listed: tuple[GemmTiling, ...], products: Math, c: int, k: int, taps: int, shortcut_c: int
) -> list[tuple[GemmTiling, int]]:
    """The listed tilings, cut down to these channels, and the steps that each takes over the depth."""
    found = {}
    for given in listed:
        deepest, n = given.k * 2 // products.itemsize, block_for(k, 16, given.n)
        if given.warps > 4 and (n < given.n or products is Math.INT8):
            continue
        depth = block_for(min(c, shortcut_c or c), min_depth(products), deepest)
        steps = taps * ceil_div(c, depth) + ceil_div(shortcut_c, depth)
        found[given._replace(n=n, k=depth)] = steps
        flat_depth = block_for(taps * c, min_depth(products), deepest)
        if not shortcut_c and (flat_steps := ceil_div(taps * c, flat_depth)) < 0.8 * steps:
            found[given._replace(n=n, k=flat_depth, flat=True)] = flat_steps
    return list(found.items())


def count_tiles(problem: ConvProblem, tiling: GemmTiling) -> int:
    x, y, groups = problem.x, problem.sums, problem.groups
    per_image = problem.has(InputMean) or problem.has(Gate)
    down = x.n * ceil_div(x.h * x.w, tiling.m) if per_image else ceil_div(y.pixels, tiling.m)
    return down * groups * ceil_div(y.c // groups, tiling.n)
