"""Launches of the matrix-product convolution, which takes any shape."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from gpu.kernels.launch import MOST_COUNTERS, Chip, Launch, arithmetic, block_for, ceil_div, describe
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Operand

MOST_SPLITS = 8


@dataclass(frozen=True)
class Tiling:
    """`early` starts the next kernel sooner, which hides its launch but may crowd its programs together."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1
    early: bool = False


# For 16-bit operands; with 32 bits, k is halved. The first two are for a classifier's few rows.
_TILINGS = (
    Tiling(16, 32, 128, 4, 6), Tiling(32, 32, 128, 4, 6),
    Tiling(64, 16, 64, 4, 8), Tiling(64, 32, 64, 4, 6), Tiling(64, 32, 128, 4, 4),
    Tiling(64, 64, 64, 4, 2), Tiling(64, 64, 64, 4, 4), Tiling(64, 64, 64, 4, 6),
    Tiling(64, 128, 64, 4, 4), Tiling(64, 128, 64, 8, 6), Tiling(128, 64, 64, 4, 3),
    Tiling(128, 128, 64, 8, 3), Tiling(128, 128, 64, 8, 5), Tiling(256, 128, 64, 8, 4),
)  # fmt: skip
# Without tensor cores each thread multiplies its own elements, and a deep tile only slows the compiler.
_FP32_TILINGS = (Tiling(32, 32, 32, 4, 3), Tiling(64, 64, 32, 4, 3), Tiling(128, 64, 32, 8, 3))
_SPLITS = (1, 2, 3, 4, 6, MOST_SPLITS)
_SHORTLIST = 6
EARLY = "_early"


@lru_cache(1024)
def candidates(problem: ConvProblem, chip: Chip) -> list[Launch]:
    """The most promising first. One that needs no workspace is always among them."""
    if problem.extras - {"scaled", "shortcut", "mean", "output_dtype"} or (
        problem.scaled and problem.shortcut
    ):
        return []
    ranked = sorted(_tilings(problem, chip), key=lambda tiling: _cost(problem, tiling, chip))
    unsplit = [tiling for tiling in ranked if tiling.splits == 1]
    found = []
    for tiling in dict.fromkeys(ranked[:_SHORTLIST] + unsplit[:1]):
        programs, twin = _tiles(problem, tiling) * tiling.splits, replace(tiling, early=True)
        if chip.arch < 90 or programs > 3 * chip.multiprocessors:
            found += [tiling]
        elif programs <= chip.multiprocessors and problem.y.pixels <= 256:
            found += [twin, tiling]
        else:
            found += [tiling, twin]
    return [launch(problem, tiling) for tiling in found]


def launch(problem: ConvProblem, tiling: Tiling) -> Launch:
    x, y, window, shortcut = problem.x, problem.y, problem.window, problem.shortcut
    c_unit, k_unit = math.gcd(x.c, shortcut.x.c if shortcut else 0, tiling.k), math.gcd(y.c, tiling.n)
    tiles = _tiles(problem, tiling)
    operands = problem.operands()
    if tiling.splits > 1:
        operands["workspace"] = Operand((tiles, tiling.splits, tiling.m, tiling.n), "float32")
        operands["arrivals"] = Operand((tiles,), "int32")
    sizes = {
        "pixels": x.pixels if problem.mean else y.pixels,
        "c_units": x.c // c_unit,
        "k_units": y.c // k_unit,
    }
    sizes |= {"height": x.h, "width": x.w, "out_height": y.h, "out_width": y.w, "early": int(tiling.early)}
    if not problem.is_pointwise:
        pairs = {
            "taps": window.size,
            "stride": window.stride,
            "pad": window.pad_before,
            "dilation": window.dilation,
        }
        sizes |= {f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("hw")}
    if shortcut:
        sizes |= {"shortcut_units": shortcut.x.c // c_unit, "shortcut_stride": shortcut.stride}
        sizes |= {"shortcut_height": shortcut.x.h, "shortcut_width": shortcut.x.w}
    name = f"{'gemm' if problem.is_pointwise else 'implicit_gemm'}_{tiling.m}x{tiling.n}x{tiling.k}"
    name += f"_w{tiling.warps}_s{tiling.stages}" + (f"_split{tiling.splits}" if tiling.splits > 1 else "")
    return describe(
        name + EARLY * tiling.early,
        ".implicit_gemm.implicit_gemm",
        (tiles, tiling.splits),
        operands,
        sizes,
        {"C_UNIT": c_unit, "K_UNIT": k_unit, "GATHER": not problem.is_pointwise, "MEAN": problem.mean}
        | arithmetic(problem)
        | {"MOST_SPLITS": MOST_SPLITS}
        | {"BLOCK_M": tiling.m, "BLOCK_N": tiling.n, "BLOCK_K": tiling.k},
        tiling.warps,
        tiling.stages,
        prefetches=True,
    )


def _tilings(problem: ConvProblem, chip: Chip) -> list[Tiling]:
    x, y, itemsize = problem.x, problem.y, problem.precision.itemsize
    found = []
    for listed in _FP32_TILINGS if problem.precision is Precision.FP32 else _TILINGS:
        k = block_for(
            min(x.c, problem.shortcut.x.c) if problem.shortcut else x.c, 16, listed.k * 2 // itemsize
        )
        tiling = replace(listed, n=block_for(y.c, 16, listed.n), k=k)
        if _suits(problem, tiling, chip) and (tiling.n == listed.n or tiling.warps == 4):
            splits = (count for count in _SPLITS if _may_split(problem, tiling, count, chip))
            found += [replace(tiling, splits=count) for count in splits]
    return list(dict.fromkeys(found))


def _suits(problem: ConvProblem, tiling: Tiling, chip: Chip) -> bool:
    rows = problem.x.h * problem.x.w if problem.mean else problem.y.pixels
    # A mean needs its image in one tile. Under 64 rows, a tile cannot use Hopper's fast instructions.
    must_cover = problem.mean or (tiling.m < 64 and problem.precision is not Precision.FP32)
    if (must_cover and rows > tiling.m) or tiling.m > max(64, 2 * rows):
        return False
    # The largest tile has a multiprocessor to itself, so nothing hides its start and its end.
    if tiling.m > 128 and (problem.residual or problem.out_channels < 512 or _steps(problem, tiling) < 6):
        return False
    return _shared_bytes(problem, tiling) <= chip.shared_bytes


def _may_split(problem: ConvProblem, tiling: Tiling, splits: int, chip: Chip) -> bool:
    """Only to fill a GPU that the tiles alone leave idle."""
    idle = _tiles(problem, tiling) * splits <= min(2 * chip.multiprocessors, MOST_COUNTERS)
    return splits == 1 or (idle and tiling.m * tiling.n <= 64 * 64 and _steps(problem, tiling) >= 2 * splits)


def _tiles(problem: ConvProblem, tiling: Tiling) -> int:
    y = problem.y
    return (y.n if problem.mean else ceil_div(y.pixels, tiling.m)) * ceil_div(y.c, tiling.n)


def _steps(problem: ConvProblem, tiling: Tiling) -> int:
    shortcut = ceil_div(problem.shortcut.x.c, tiling.k) if problem.shortcut else 0
    return problem.window.taps * ceil_div(problem.x.c, tiling.k) + shortcut


def _shared_bytes(problem: ConvProblem, tiling: Tiling) -> int:
    return tiling.stages * (tiling.m + tiling.n) * tiling.k * problem.precision.itemsize


def _cost(problem: ConvProblem, tiling: Tiling, chip: Chip) -> float:
    """What the busiest multiprocessor does. The weights were fitted to rank tilings for ResNet layers on an
    H100; they predict no time."""
    m, n, itemsize = tiling.m, tiling.n, problem.precision.itemsize
    programs = ceil_div(_tiles(problem, tiling) * tiling.splits, chip.multiprocessors)
    steps, shared_bytes = ceil_div(_steps(problem, tiling), tiling.splits), _shared_bytes(problem, tiling)
    together = min(chip.shared_bytes // shared_bytes, 65536 // (2 * m * n + 1024 * tiling.warps))
    rounds = ceil_div(programs, max(1, together))
    loaded_bytes = programs * steps * (min(m, problem.x.pixels) + n) * tiling.k * itemsize
    stored_bytes = programs * m * n * itemsize * (1 + problem.residual)
    waiting = rounds * (1.19 + 0.48 * steps / (tiling.stages - 1))
    joining = 2.7 + 25e-6 * tiling.splits * m * n * 4 if tiling.splits > 1 else 0
    return 41e-6 * loaded_bytes + 127e-6 * stored_bytes + 23e-6 * shared_bytes + waiting + joining
