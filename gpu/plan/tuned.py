"""Choosing a kernel from what the tuner has measured."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpu.kernels.launch import Chip
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.heuristic import Rank
from gpu.plan.limits import Limits
from gpu.plan.program import Choice, Ranked
from gpu.plan.providers import launches, suits_cudnn
from gpu.plan.ranking import examine

# The reasons that mean a kernel misbehaved, as opposed to being ruled out beforehand.
FAILURES = ("wrong_result", "drops_nan", "crashed", "stalled", "unstable", "uncompilable")
RULED_OUT = ("denied", "workspace")
_CUDNN_CANDIDATES = 5


def is_complete(record: Sequence[Ranked], limits: Limits) -> bool:
    """Whether all that the limits kept from being measured is still ruled out."""
    skipped = (ranked for ranked in record if ranked.rejected in RULED_OUT)
    return all(limits.rejection(ranked.algorithm, ranked.workspace_bytes or 0) for ranked in skipped)


def to_measure(
    problem: ConvProblem, chip: Chip, rank: Rank, limits: Limits, record: Sequence[Ranked]
) -> tuple[list[Choice], list[Ranked]]:
    """The candidates that the record lacks, and the record with those added that need no trial."""
    known = {ranked.algorithm: ranked for ranked in record if ranked.rejected not in RULED_OUT}
    candidates = [Choice.of(launch, problem.math) for launch in launches(problem, chip)]
    accepted = 0
    for ranked in examine(problem, rank(problem), limits, probe_nan=False) if suits_cudnn(problem) else ():
        if ranked.rejected:
            known.setdefault(ranked.algorithm, ranked)
            continue
        candidates.append(Choice.of_engine(ranked))
        if (accepted := accepted + 1) == _CUDNN_CANDIDATES:
            break
    for choice in candidates:
        if rejection := limits.rejection(choice.algorithm, choice.workspace_bytes):
            known.setdefault(choice.algorithm, choice.ranked(*rejection))
    return [choice for choice in candidates if choice.algorithm not in known], list(known.values())


def by_time(record: Sequence[Ranked]) -> tuple[Ranked, ...]:
    return tuple(sorted(record, key=lambda r: math.inf if r.rejected or r.time_us is None else r.time_us))


def usable(problem: ConvProblem, chip: Chip, record: Sequence[Ranked], limits: Limits) -> list[Choice]:
    """The candidates that passed and that the limits allow, the fastest first."""
    offered = {launch.algorithm: launch for launch in launches(problem, chip)}
    ranking = by_time([_within(ranked, limits) for ranked in record])
    choices = []
    for ranked in ranking:
        if ranked.rejected or ranked.time_us is None:
            break
        if ranked.provider == "cudnn":
            choices.append(Choice.of_engine(ranked))
        elif ranked.algorithm in offered:
            choices.append(Choice.of(offered[ranked.algorithm], problem.math))
    return [replace(choice, ranking=ranking) for choice in choices]


def with_times(choice: Choice, record: Sequence[Ranked]) -> Choice:
    """The same choice, showing what was measured of its candidates."""
    times = {ranked.algorithm: ranked.time_us for ranked in record}
    return replace(choice, ranking=tuple(replace(r, time_us=times.get(r.algorithm)) for r in choice.ranking))


def streaming_us(problem: Problem) -> float:
    """An estimate for the steps that have one kernel and are not timed: a launch, and their bytes."""
    return 1.5 + sum(operand.nbytes for operand in problem.operands().values()) / 2.5e6


def _within(ranked: Ranked, limits: Limits) -> Ranked:
    rejection = None if ranked.rejected else limits.rejection(ranked.algorithm, ranked.workspace_bytes or 0)
    return replace(ranked, rejected=rejection[0], detail=rejection[1]) if rejection else ranked
