"""The provider of the convolution of one pixel an image."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpu.graph.tensors import VECTOR
from gpu.kernels.fusions import Chained, OutputCast
from gpu.kernels.launch import MAX_GRID_ROWS, Chip, Launch, block_for, ceil_div, conv_launch
from gpu.kernels.problems import ConvProblem, Trait
from gpu.providers.interface import TritonConvProvider

# A thread keeps its weights in registers.
_MAX_BYTES_EACH = 320
_CHAINED_EACH = 16
# Each image reads the weights anew, so beyond this much a matrix product is always faster.
_MAX_READ_WEIGHTS = 16 << 20


class MatvecTiling(NamedTuple):
    """A block's share: `n` output channels of one image."""

    n: int
    warps: int


def launches(problem: ConvProblem, chip: Chip) -> Iterator[Launch]:
    x, k = problem.x, problem.out_channels
    if problem.residual or not problem.is_pointwise:
        return
    if x.pixels > x.n or x.n > MAX_GRID_ROWS or x.n * x.c * k > _MAX_READ_WEIGHTS:
        return
    if problem.has(Chained):
        tilings = [MatvecTiling(block_for(k, 4, 2 * k), warps) for warps in (4, 8, 16)]
        tilings.sort(key=lambda tiling: abs(math.log(_bytes_each(problem, tiling) / 48)))
    else:
        tilings = [MatvecTiling(block_for(k, 1, n), 4) for n in (4, 16, 64)]
        wanted = 64 if x.n * k * x.c > 1 << 21 else 24
        tilings.sort(key=lambda tiling: abs(math.log(_bytes_each(problem, tiling) / wanted)))
    for tiling in dict.fromkeys(tilings):
        if _bytes_each(problem, tiling) <= _MAX_BYTES_EACH and tiling.n <= 32 * tiling.warps:
            yield launch(problem, tiling)


def launch(problem: ConvProblem, tiling: MatvecTiling) -> Launch:
    c, k, chained = problem.x.c, problem.out_channels, problem.fusion(Chained)
    c_unit, k_unit, block_c = (
        math.gcd(c, VECTOR),
        math.gcd(k, VECTOR) if chained else 1,
        _block_c(problem, tiling),
    )
    sizes = {"c_units": c // c_unit, "k_units": k // k_unit}
    constants = {"C_UNIT": c_unit, "K_UNIT": k_unit, "CHUNKS": ceil_div(c, block_c)}
    constants |= {"BLOCK_N": tiling.n, "BLOCK_C": block_c}
    programs = ceil_div(k, tiling.n)
    if chained:
        sizes["chained_k"] = chained.out_channels
        constants["BLOCK_CHAINED"] = share = 32 * tiling.warps * _CHAINED_EACH // tiling.n
        programs = ceil_div(chained.out_channels, share)
    name = f"matvec{'_chain' if chained else ''}_{tiling.n}_w{tiling.warps}"
    grid = (programs, problem.x.n)
    return conv_launch(problem, name, ".matvec.matvec", grid, sizes, constants, tiling.warps)


def _block_c(problem: ConvProblem, tiling: MatvecTiling) -> int:
    """Input channels in a chunk: one wide load a thread, or two where that keeps a row in one warp."""
    return block_for(problem.x.c, 1, max(64, 32 * tiling.warps * VECTOR // tiling.n))


def _bytes_each(problem: ConvProblem, tiling: MatvecTiling) -> float:
    block_c = _block_c(problem, tiling)
    return ceil_div(problem.x.c, block_c) * block_c * tiling.n * problem.math.itemsize / (32 * tiling.warps)


PROVIDER = TritonConvProvider(launches, {Trait.FORMULA, Trait.TF32X3, Chained, OutputCast})
