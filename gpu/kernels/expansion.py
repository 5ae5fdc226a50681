"""Launches of the 1×1 convolution that keeps its input rows on the chip."""

from dataclasses import dataclass, replace

from gpu.kernels.launch import Chip, Constant, Launch, arithmetic, block_for, ceil_div, conv_launch
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem

_DEEPEST = 256


@dataclass(frozen=True)
class Tiling:
    """`spans` programs share the output channels of the same rows."""

    m: int
    n: int
    warps: int
    stages: int
    spans: int = 1


_TILINGS = (
    Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(128, 64, 8, 3),
    Tiling(64, 32, 4, 3), Tiling(128, 32, 8, 4), Tiling(64, 32, 4, 2),
)  # fmt: skip


def candidates(problem: ConvProblem, chip: Chip) -> list[Launch]:
    """The most promising first."""
    y = problem.y
    if problem.extras - {"shortcut", "chained", "formula"} or not problem.is_pointwise or problem.x.c >= y.c:
        return []
    if problem.depth > _DEEPEST or (problem.chained and problem.chained.out_channels > _DEEPEST):
        return []
    if problem.precision is Precision.FP32:
        tilings = [Tiling(32, 32, 4, 2)]
    else:
        tilings = list(_TILINGS)
        # With more rows than multiprocessors, what counts is that a dozen warps can share each.
        if ceil_div(y.pixels, 64) > chip.multiprocessors:
            tilings.sort(
                key=lambda t: (-min(12, chip.shared_bytes // _shared_bytes(problem, t) * t.warps), -t.n, -t.m)
            )
    fitting = [tiling for tiling in tilings if _shared_bytes(problem, tiling) <= chip.shared_bytes]
    return [launch(problem, _spread(problem, tiling, chip)) for tiling in fitting[:4]]


def launch(problem: ConvProblem, tiling: Tiling) -> Launch:
    y, shortcut, chained = problem.y, problem.shortcut, problem.chained
    sizes = {"pixels": y.pixels, "span": ceil_div(y.c, tiling.n) // tiling.spans * tiling.n}
    constants: dict[str, Constant] = {"C": problem.x.c, "K": y.c, "BLOCK_C": _whole(problem.x.c)}
    constants |= arithmetic(problem.math)
    constants |= {"BLOCK_M": tiling.m, "BLOCK_N": tiling.n, "STAGES": tiling.stages}
    if shortcut:
        sizes |= {"out_height": y.h, "out_width": y.w, "shortcut_stride": shortcut.stride}
        sizes |= {"shortcut_height": shortcut.x.h, "shortcut_width": shortcut.x.w}
        constants |= {"SHORTCUT_C": shortcut.x.c, "BLOCK_SHORTCUT": _whole(shortcut.x.c)}
    if chained:
        constants |= {"CHAINED_K": chained.out_channels, "BLOCK_CHAINED": _whole(chained.out_channels)}
    name = f"{'chain' if chained else 'expansion'}_{tiling.m}x{tiling.n}_w{tiling.warps}_s{tiling.stages}"
    return conv_launch(
        problem,
        name + (f"_span{tiling.spans}" if tiling.spans > 1 else ""),
        ".expansion.expansion",
        (ceil_div(y.pixels, tiling.m) * tiling.spans,),
        sizes,
        constants,
        tiling.warps,
        tiling.stages,
    )


def _spread(problem: ConvProblem, tiling: Tiling, chip: Chip) -> Tiling:
    """Shares out the channels while the rows alone leave the GPU short of programs."""
    pieces, programs, spans = ceil_div(problem.y.c, tiling.n), ceil_div(problem.y.pixels, tiling.m), 1
    while not problem.chained and programs * spans < 2 * chip.multiprocessors and pieces % (4 * spans) == 0:
        spans *= 2
    return replace(tiling, spans=spans)


def _shared_bytes(problem: ConvProblem, tiling: Tiling) -> int:
    """The rows, each stage's filters and residual, the output on its way out, and the biases."""
    depth = _whole(problem.x.c) + (_whole(problem.shortcut.x.c) if problem.shortcut else 0)
    filters = tiling.n * (depth + (_whole(problem.chained.out_channels) if problem.chained else 0))
    tiles = (1 + problem.residual * (tiling.stages - 1)) * tiling.m * tiling.n
    return (tiling.m * depth + tiling.stages * filters + tiles) * problem.precision.itemsize + 1024


def _whole(channels: int) -> int:
    return block_for(channels, 16, 2 * channels)
