"""The provider of the 1×1 convolution that keeps its input rows on the chip."""

from dataclasses import dataclass, replace

from gpu.kernels.fusions import Chained, QuantizedShortcut, Shortcut
from gpu.kernels.launch import Chip, Constant, Launch, arithmetic, block_for, ceil_div, conv_launch, min_depth
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Trait
from gpu.providers.interface import TritonConvProvider

_MAX_DEPTH = 256


@dataclass(frozen=True)
class ExpansionTiling:
    """A tile of `m` pixels by `n` channels. `spans` blocks share the output channels of the same pixels."""

    m: int
    n: int
    warps: int
    stages: int
    spans: int = 1


_TILINGS = (
    ExpansionTiling(64, 64, 4, 3), ExpansionTiling(64, 64, 4, 2), ExpansionTiling(128, 64, 8, 3),
    ExpansionTiling(64, 32, 4, 3), ExpansionTiling(128, 32, 8, 4), ExpansionTiling(64, 32, 4, 2),
)  # fmt: skip


def launches(problem: ConvProblem, chip: Chip) -> list[Launch]:
    """The best few tilings that fit in shared memory."""
    y, shortcut, chained = problem.y, problem.fusion(Shortcut), problem.fusion(Chained)
    if not problem.is_pointwise or problem.x.c >= y.c:
        return []
    depth = problem.depth + (shortcut.x.c if shortcut else 0)
    if (
        max(depth // (2 if problem.math is Math.INT8 else 1), chained.out_channels if chained else 0)
        > _MAX_DEPTH
    ):
        return []
    if problem.math is Math.FP32:
        tilings = [ExpansionTiling(32, 32, 4, 2)]
    elif problem.math is Math.INT8:
        tilings = _int8_tilings(problem, chip)
    else:
        tilings = list(_TILINGS)
        # With more rows than multiprocessors, what counts is that a dozen warps can share each.
        if ceil_div(y.pixels, 64) > chip.multiprocessors:
            tilings.sort(
                key=lambda t: (-min(12, chip.shared_bytes // _shared_bytes(problem, t) * t.warps), -t.n, -t.m)
            )
    fitting = [tiling for tiling in tilings if _shared_bytes(problem, tiling) <= chip.shared_bytes]
    return [launch(problem, _spread(problem, tiling, chip)) for tiling in fitting[:4]]


def _int8_tilings(problem: ConvProblem, chip: Chip) -> list[ExpansionTiling]:
    """The tilings in the order that was measured. Registers limit them, and not shared memory."""
    plain, tall, narrow = (
        ExpansionTiling(64, 64, 4, 3),
        ExpansionTiling(128, 32, 4, 3),
        ExpansionTiling(64, 32, 4, 3),
    )
    wide, chained = ExpansionTiling(128, 64, 8, 3), problem.fusion(Chained)
    if problem.y.pixels < 128 * chip.multiprocessors:
        return [plain, narrow]
    if problem.has(QuantizedShortcut):
        return [tall, narrow, plain, wide]
    if chained:
        return [tall, plain, narrow] if chained.out_channels <= 128 else [plain, narrow, wide]
    if problem.x.c > 128:
        return [replace(wide, warps=4), wide, plain]
    return [wide, plain, tall] if problem.x.c > 64 else [plain, tall, wide]


def launch(problem: ConvProblem, tiling: ExpansionTiling) -> Launch:
    y, shortcut, chained = problem.y, problem.fusion(Shortcut), problem.fusion(Chained)
    sizes = {"pixels": y.pixels, "span": ceil_div(y.c, tiling.n) // tiling.spans * tiling.n}
    constants: dict[str, Constant] = {"C": problem.x.c, "K": y.c, "BLOCK_C": _whole(problem, problem.x.c)}
    constants |= arithmetic(problem.math)
    constants |= {"BLOCK_M": tiling.m, "BLOCK_N": tiling.n, "STAGES": tiling.stages}
    if shortcut:
        sizes |= {"out_height": y.h, "out_width": y.w, "shortcut_stride": shortcut.stride}
        sizes |= {"shortcut_height": shortcut.x.h, "shortcut_width": shortcut.x.w}
        constants |= {"SHORTCUT_C": shortcut.x.c, "BLOCK_SHORTCUT": _whole(problem, shortcut.x.c)}
    if isinstance(shortcut, QuantizedShortcut):
        constants["ROUNDS_SHORTCUT"] = shortcut.is_rounded
    if chained:
        constants |= {
            "CHAINED_K": chained.out_channels,
            "BLOCK_CHAINED": _whole(problem, chained.out_channels),
        }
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


def _spread(problem: ConvProblem, tiling: ExpansionTiling, chip: Chip) -> ExpansionTiling:
    """Splits the channels among more blocks while the pixels alone leave multiprocessors idle."""
    pieces, programs, spans = ceil_div(problem.y.c, tiling.n), ceil_div(problem.y.pixels, tiling.m), 1
    while (
        not problem.has(Chained) and programs * spans < 2 * chip.multiprocessors and pieces % (4 * spans) == 0
    ):
        spans *= 2
    return replace(tiling, spans=spans)


def _shared_bytes(problem: ConvProblem, tiling: ExpansionTiling) -> int:
    """Shared memory for the input rows, each stage's filters and residual, the output and the biases."""
    shortcut, chained = problem.fusion(Shortcut), problem.fusion(Chained)
    depth = _whole(problem, problem.x.c) + (_whole(problem, shortcut.x.c) if shortcut else 0)
    filters = tiling.n * (depth + (_whole(problem, chained.out_channels) if chained else 0))
    tiles = (1 + problem.residual * (tiling.stages - 1)) * tiling.m * tiling.n
    return (tiling.m * depth + tiling.stages * filters + tiles) * problem.math.itemsize + 1024


def _whole(problem: ConvProblem, channels: int) -> int:
    return block_for(channels, min_depth(problem.math), 2 * channels)


def _is_memory_bound(problem: ConvProblem, chip: Chip) -> bool:
    """Whether the product is so shallow that the time goes to the residual and the output."""
    deepest = 128 if problem.has(Trait.FORMULA) and not problem.residual else 64
    if problem.math is Math.INT8 and problem.residual:
        deepest = 256
    elif problem.math is Math.TF32X3:
        deepest = 32
    elif problem.math is Math.TF32 and problem.residual:
        deepest = 128
    return problem.x.c <= deepest and problem.y.pixels >= 128 * chip.multiprocessors


PROVIDER = TritonConvProvider(
    launches,
    {Trait.FORMULA, Trait.TF32X3, Trait.INT8, Trait.MIXED_TYPES, Shortcut, QuantizedShortcut, Chained},
    _is_memory_bound,
)
