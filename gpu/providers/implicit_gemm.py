"""The provider of the implicit GEMM convolution, which takes any shape."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gpu.graph.ir import as_formula
from gpu.kernels.fusions import (
    ComputedWeights,
    Gate,
    InputFormula,
    InputMean,
    InputZeroPoint,
    Interleave,
    OutputCast,
    Scale,
    Shortcut,
    WeightZeroPoint,
)
from gpu.kernels.launch import (
    MAX_COUNTERS,
    Chip,
    Constant,
    Launch,
    arithmetic,
    block_for,
    ceil_div,
    conv_launch,
    image_sizes,
    listed,
    min_depth,
    reciprocal,
    widest_load,
    window_constants,
)
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Operand, Trait
from gpu.providers.interface import TritonConvProvider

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
_SPLITS = (1, 2, 3, 4, 6, MAX_SPLITS)
_SHORTLIST = 6
EARLY = "_early"


def launches(problem: ConvProblem, chip: Chip) -> Iterator[Launch]:
    """The best few tilings by estimated cost. One that needs no workspace is always among them."""
    if problem.has(Scale) and problem.has(Shortcut):
        return
    ranked = [tiling for _, tiling in sorted(costed_tilings(problem, chip), key=lambda pair: pair[0])]
    ranked = [*_for_many_tiles(problem, ranked[0], chip), *ranked] if ranked else []
    unsplit = [tiling for tiling in ranked if tiling.splits == 1]
    for tiling in dict.fromkeys(ranked[:_SHORTLIST] + unsplit[:1]):
        programs, twin = _tiles(problem, tiling) * tiling.splits, tiling._replace(early=True)
        if chip.arch < 90 or programs > 3 * chip.multiprocessors:
            forms = [tiling]
        elif programs <= chip.multiprocessors and min(problem.y.pixels, problem.sums.pixels) <= 256:
            forms = [twin, tiling]
        else:
            forms = [tiling, twin]
        yield from (launch(problem, form) for form in forms)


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


def launch(problem: ConvProblem, tiling: GemmTiling) -> Launch:
    x, y, window, shortcut, pitch = (
        problem.x,
        problem.y if problem.has(InputMean) else problem.sums,
        problem.window,
        problem.fusion(Shortcut),
        problem.pitch,
    )
    c, k, tiles = x.c // problem.groups, y.c // problem.groups, _tiles(problem, tiling)
    types = problem.types
    c_unit, k_unit = (
        math.gcd(c, shortcut.x.c if shortcut else 0, tiling.k),
        math.gcd(problem.y.c // problem.groups, tiling.n),
    )
    # Short of a whole tile, which needs no mask, a unit beyond the widest load would only be one more kernel.
    x_load, y_load = widest_load(types.x), widest_load(types.y)
    c_unit = c_unit if c_unit == tiling.k else min(c_unit, x_load)
    k_unit = k_unit if k_unit == tiling.n else min(k_unit, y_load)
    scratch = {}
    if tiling.splits > 1:
        sums = "int32" if problem.math is Math.INT8 else "float32"
        scratch["workspace"] = Operand((tiles, tiling.splits, tiling.m, tiling.n), sums)
        scratch["arrivals"] = Operand((tiles,), "int32")
    sizes = image_sizes(x, y, window) | {
        "pixels": x.pixels if problem.has(InputMean) else y.pixels,
        "c_units": c // c_unit,
        "k_units": k // k_unit,
        "x_units": pitch.x // min(c_unit, x_load),
        "residual_units": pitch.residual // min(k_unit, widest_load(types.residual or types.y)),
        "y_units": pitch.y // min(k_unit, y_load),
        "early": int(tiling.early),
    }
    if problem.groups > 1:
        sizes["groups"] = problem.groups
    if gather := not problem.is_pointwise:
        sizes |= {name.lower(): value for name, value in window_constants(window).items()}
        sizes |= reciprocal("per_chunks", ceil_div(c, tiling.k)) | reciprocal("per_taps_w", window.size[1])
    if gather or shortcut or problem.has(Interleave):
        sizes |= reciprocal("per_width", y.w) | reciprocal("per_height", y.h)
    if shortcut:
        sizes |= {"shortcut_units": shortcut.x.c // c_unit, "shortcut_stride": shortcut.stride}
        sizes |= {"shortcut_height": shortcut.x.h, "shortcut_width": shortcut.x.w}
    constants: dict[str, Constant] = {
        "C_UNIT": c_unit,
        "K_UNIT": k_unit,
        "GATHER": gather,
        "MEAN": problem.has(InputMean),
    }
    constants |= {"FLAT": (c, window.size[1]) if tiling.flat else None, "MAX_SPLITS": MAX_SPLITS}
    constants |= {"BLOCK_M": tiling.m, "BLOCK_N": tiling.n, "BLOCK_K": tiling.k} | arithmetic(problem.math)
    if problem.has(ComputedWeights):
        constants["COMPUTED_W"] = True
    if prologue := problem.fusion(InputFormula):
        constants["X_VECTORS"] = prologue.formula.inputs - 1
    if interleave := problem.fusion(Interleave):
        sizes |= listed("kept", [*interleave.phases[2:], interleave.height, interleave.width])
        constants["PHASES"] = tuple(interleave.phases[:2])
    name = f"{'implicit_gemm' if gather else 'gemm'}_{tiling.m}x{tiling.n}x{tiling.k}" + "_flat" * tiling.flat
    name += f"_w{tiling.warps}_s{tiling.stages}" + f"_split{tiling.splits}" * (tiling.splits > 1)
    function, grid = ".implicit_gemm.implicit_gemm", (tiles, tiling.splits)
    name += EARLY * tiling.early
    return conv_launch(problem, name, function, grid, sizes, constants, tiling.warps, tiling.stages, scratch)


def costed_tilings(problem: ConvProblem, chip: Chip) -> Iterator[tuple[float, GemmTiling]]:
    """Each tiling that fits, with its cost: what the busiest multiprocessor does. The coefficients were
    fitted to rank tilings on an H100, and predict no time."""
    x, shortcut, itemsize = problem.x, problem.fusion(Shortcut), problem.math.itemsize
    c, k, pixels = x.c // problem.groups, problem.out_channels // problem.groups, x.pixels
    shortcut_c = shortcut.x.c if shortcut else 0
    rows = x.h * x.w if problem.has(InputMean) or problem.has(Gate) else problem.sums.pixels
    for tiling, steps in _fitted(problem.math, c, k, problem.window.taps, shortcut_c):
        m, n, depth, warps, stages = tiling[:5]
        shared_bytes = stages * (m + n) * depth * itemsize
        # A mean needs its image in one tile. Under 64 rows, a tile cannot use Hopper's fast instructions.
        must_cover = problem.has(InputMean) or (m < 64 and problem.math is not Math.FP32)
        if (must_cover and rows > m) or m > max(64, 2 * rows) or shared_bytes > chip.shared_bytes:
            continue
        tiles = _tiles(problem, tiling)
        together = max(1, min(chip.shared_bytes // shared_bytes, 65536 // (3 * m * n // 2 + 1024 * warps)))
        for splits in _SPLITS:
            # Splitting is only to fill a GPU that the tiles alone leave idle.
            idle = tiles * splits <= min(2 * chip.multiprocessors, MAX_COUNTERS)
            if splits > 1 and not (idle and m * n <= 64 * 64 and steps >= 2 * splits):
                break
            programs, iterations = ceil_div(tiles * splits, chip.multiprocessors), ceil_div(steps, splits)
            loaded_bytes = programs * iterations * (min(m, pixels) + n) * depth * itemsize
            stored_bytes = programs * m * n * itemsize * (1 + problem.residual)
            waiting = ceil_div(programs, together) * (1.19 + 0.48 * iterations / (stages - 1))
            joining = 2.7 + 25e-6 * splits * m * n * 4 if splits > 1 else 0
            cost = 41e-6 * loaded_bytes + 127e-6 * stored_bytes + 23e-6 * shared_bytes + waiting + joining
            yield cost, tiling._replace(splits=splits) if splits > 1 else tiling


@lru_cache(4096)
def _fitted(products: Math, c: int, k: int, taps: int, shortcut_c: int) -> list[tuple[GemmTiling, int]]:
    """The listed tilings, cut down to these channels, and the steps that each takes over the depth."""
    found = {}
    for given in _FP32_TILINGS if products is Math.FP32 else _TILINGS:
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


def _tiles(problem: ConvProblem, tiling: GemmTiling) -> int:
    x, y, groups = problem.x, problem.sums, problem.groups
    per_image = problem.has(InputMean) or problem.has(Gate)
    down = x.n * ceil_div(x.h * x.w, tiling.m) if per_image else ceil_div(y.pixels, tiling.m)
    return down * groups * ceil_div(y.c // groups, tiling.n)


PROVIDER = TritonConvProvider(
    launches,
    {
        Trait.GROUPED, Trait.PITCHED, Trait.FORMULA, Trait.TF32X3, Trait.INT8, Trait.MIXED_TYPES,
        ComputedWeights, Gate, InputFormula, InputMean, Interleave, OutputCast, Scale, Shortcut,
        InputZeroPoint, WeightZeroPoint,
    },
)  # fmt: skip
