"""Choosing kernels by rules on the shape, with no timing.

The rules come from timing every candidate for the layers of ResNets, mobile nets and a detector on an H100.
On any other architecture nothing is fused across layers, and cuDNN's ranking decides.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, partial

from gpu.kernels.fusions import STEM_WINDOW, Chained, InputMean, PlanarInput, QuantizedShortcut, Shortcut
from gpu.kernels.launch import Chip
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.kernel_selection.selector import KernelSelector, usable
from gpu.plan.tasks import Task
from gpu.providers import cudnn, table
from gpu.providers.interface import Candidate, Ranking, Target


def by_rule(target: Target, rank: Callable[[Problem], Ranking] | None = None) -> KernelSelector:
    """The selector of the fewest steps that the rules allow. `rank` replaces the heuristic's ranking."""
    ranking = cache(rank or partial(heuristic_ranking, target=target))

    def cost(task: Task) -> float:
        problem = task.problem
        if len(task.nodes) == 1 or not isinstance(problem, ConvProblem):
            return 1
        return 1 if _is_worth_fusing(problem, target.chip) and usable(ranking(problem)) else math.inf

    return KernelSelector(ranking, cost)


def by_rule_quickly(target: Target) -> KernelSelector:
    """The selector for a shape that a caller waits for. It builds no ranking beyond the first usable
    kernel, so give it a target without cuDNN, which takes 10 ms a layer to ask."""

    def first_usable(problem: Problem) -> Ranking:
        return tuple(itertools.islice((c for c in _candidates(problem, target) if not c.rejected), 1))

    return by_rule(target, first_usable)


def heuristic_ranking(problem: Problem, target: Target) -> Ranking:
    return tuple({candidate.algorithm: candidate for candidate in _candidates(problem, target)}.values())


def _candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Candidates in the rules' order. A costly provider is asked no more once one has been accepted."""
    is_decided = False
    for provider in sorted(table.PROVIDERS, key=lambda provider: -provider.priority(problem, target.chip)):
        if is_decided and provider.is_costly:
            continue
        for candidate in provider.candidates(problem, target):
            if not (is_decided and provider.is_costly):
                candidate = provider.examine(problem, candidate, target, probe_nan=True)
                is_decided = is_decided or not candidate.rejected
            yield candidate


def _is_worth_fusing(problem: ConvProblem, chip: Chip) -> bool:
    if not cudnn.has_rules(problem, chip):
        return False
    if problem.has(Chained) and not _chain_pays(problem, chip):
        return False
    if problem.math is Math.INT8 and problem.has(PlanarInput) and problem.window == STEM_WINDOW:
        return False
    if problem.has(InputMean) and problem.x.n > 4:
        return False
    if problem.has(QuantizedShortcut) and problem.out_channels > 256 and not problem.has(Chained):
        return False
    # A deep 3×3, or a very large 1×1, is faster in cuDNN even with its shortcut as a step of its own.
    is_deep = problem.window.taps > 1 or problem.operations >= 150e9
    return not (problem.has(Shortcut) and is_deep and cudnn.is_faster(problem))


def _chain_pays(problem: ConvProblem, chip: Chip) -> bool:
    """Whether to chain a second convolution. One block then has all the channels of its pixels, so a wide
    layer needs pixels enough to fill the GPU."""
    if problem.x.pixels == problem.x.n:
        # With one pixel an image, each block repeats the first product.
        return problem.x.c * problem.out_channels * max(32, problem.x.n) <= 1 << 20
    if problem.out_channels <= 256:
        return True
    if problem.math is Math.INT8:
        least = 128 if problem.has(QuantizedShortcut) else 512
        return problem.out_channels <= 512 and problem.y.pixels >= least * chip.multiprocessors
    row_bytes = problem.out_channels * problem.math.itemsize
    return row_bytes <= 1024 and not problem.has(Shortcut) and problem.y.pixels >= 128 * chip.multiprocessors
