"""Choosing a kernel by rules on the shape, with no timing.

The rules come from timing every candidate for the layers of ResNets, mobile nets and a detector on an H100.
On any other architecture nothing is fused across layers, and cuDNN's ranking decides.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gpu.kernels import expansion
from gpu.kernels.launch import Chip, Launch
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem
from gpu.plan.limits import Limits
from gpu.plan.program import Choice, Ranked
from gpu.plan.providers import launches, suits_cudnn
from gpu.plan.ranking import Engine, examine

Rank = Callable[[ConvProblem], Sequence[Engine]]


def worth_fusing(problem: ConvProblem, chip: Chip) -> bool:
    if not _is_tuned_for(problem, chip):
        return False
    if problem.chained and not _chain_pays(problem, chip):
        return False
    if problem.mean and problem.x.n > 4:
        return False
    # A deep 3×3 is faster in cuDNN even with its shortcut as a step of its own.
    return not (problem.shortcut and problem.window.taps > 1 and _cudnn_is_faster(problem))


def choose(problem: ConvProblem, chip: Chip, rank: Rank, limits: Limits) -> Choice | None:
    """The first acceptable candidate in the order that the rules give. None if there is none."""
    own = [_own(launch, problem, limits) for launch in dict.fromkeys(_in_order(problem, chip))]
    own_first = _is_tuned_for(problem, chip) and not _cudnn_is_faster(problem)
    best_own = next((choice for choice, ranked in own if not ranked.rejected), None)
    own_ranking = [ranked for _, ranked in own]
    if not suits_cudnn(problem) or (own_first and best_own):
        return best_own and replace(best_own, ranking=tuple(own_ranking))
    engines = rank(problem)
    ranking = [Ranked("cudnn", engine.algorithm) for engine in engines]
    chosen = best_own
    for index, ranked in enumerate(examine(problem, engines, limits, probe_nan=True)):
        ranking[index] = ranked
        if not ranked.rejected:
            chosen = Choice.of_engine(ranked)
            break
    return chosen and replace(
        chosen, ranking=tuple(own_ranking + ranking if own_first else ranking + own_ranking)
    )


def choose_quickly(problem: ConvProblem, chip: Chip, limits: Limits) -> Choice | None:
    """For a shape that a caller waits for. Asking cuDNN would take 10 ms a layer."""
    allowed = (c for c in _in_order(problem, chip) if not limits.rejection(c.algorithm, c.workspace_bytes))
    return next((Choice.of(launch, problem.math) for launch in allowed), None)


def _own(launch: Launch, problem: ConvProblem, limits: Limits) -> tuple[Choice, Ranked]:
    choice = Choice.of(launch, problem.math)
    return choice, choice.ranked(*(limits.rejection(launch.algorithm, launch.workspace_bytes) or ()))


def _in_order(problem: ConvProblem, chip: Chip) -> Iterator[Launch]:
    # With a product this shallow, the time goes to the residual and the output, which `expansion` streams.
    if problem.x.c <= 64 and problem.y.pixels >= 128 * chip.multiprocessors:
        yield from expansion.candidates(problem, chip)
    yield from launches(problem, chip)


def _is_tuned_for(problem: ConvProblem, chip: Chip) -> bool:
    return chip.arch == 90 and problem.precision is not Precision.FP32


def _cudnn_is_faster(problem: ConvProblem) -> bool:
    """Its kernels reach a higher peak, but start more slowly and stream less well."""
    if problem.activation == "silu":
        return False
    if problem.x.c == 4:
        return True
    work = problem.operations * (problem.precision.itemsize // 2)
    if problem.window.taps > 1:
        return work >= (10e9 if problem.x.c <= 64 else 1.5e9)
    return work >= 6e9 and min(problem.x.c, problem.out_channels) >= 256


def _chain_pays(problem: ConvProblem, chip: Chip) -> bool:
    """A chain gives one program all the channels of its rows, so a wide one needs rows enough for all."""
    if problem.x.pixels == problem.x.n:
        # Of one pixel, each program repeats the first product.
        return problem.x.c * problem.out_channels * max(32, problem.x.n) <= 1 << 20
    row_bytes = problem.out_channels * problem.precision.itemsize
    if problem.out_channels <= 256:
        return True
    return row_bytes <= 1024 and not problem.shortcut and problem.y.pixels >= 128 * chip.multiprocessors
