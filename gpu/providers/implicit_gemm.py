"""The provider of the implicit GEMM convolution, which takes any shape."""

import math
from collections.abc import Iterator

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
    Chip,
    Constant,
    Launch,
    arithmetic,
    ceil_div,
    conv_launch,
    image_sizes,
    listed,
    reciprocal,
    widest_load,
    window_constants,
)
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Operand, Trait
from gpu.providers.gemm_tilings import MAX_SPLITS, GemmTiling, count_tiles, shortlist
from gpu.providers.interface import TritonConvProvider

EARLY = "_early"


def launches(problem: ConvProblem, chip: Chip) -> Iterator[Launch]:
    """The shortlisted tilings. One that leaves room on the GPU also has its `early` form."""
    if problem.has(Scale) and problem.has(Shortcut):
        return
    for tiling in shortlist(problem, chip):
        programs, twin = count_tiles(problem, tiling) * tiling.splits, tiling._replace(early=True)
        if chip.arch < 90 or programs > 3 * chip.multiprocessors:
            forms = [tiling]
        elif programs <= chip.multiprocessors and min(problem.y.pixels, problem.sums.pixels) <= 256:
            forms = [twin, tiling]
        else:
            forms = [tiling, twin]
        yield from (launch(problem, form) for form in forms)


def launch(problem: ConvProblem, tiling: GemmTiling) -> Launch:
    x, y, window, shortcut, pitch = (
        problem.x,
        problem.y if problem.has(InputMean) else problem.sums,
        problem.window,
        problem.fusion(Shortcut),
        problem.pitch,
    )
    c, k, tiles = x.c // problem.groups, y.c // problem.groups, count_tiles(problem, tiling)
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


PROVIDER = TritonConvProvider(
    launches,
    {
        Trait.GROUPED, Trait.PITCHED, Trait.FORMULA, Trait.TF32X3, Trait.INT8, Trait.MIXED_TYPES,
        ComputedWeights, Gate, InputFormula, InputMean, Interleave, OutputCast, Scale, Shortcut,
        InputZeroPoint, WeightZeroPoint,
    },
)  # fmt: skip
