"""Choosing kernels from what the tuner has measured."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial

from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.kernel_selection.heuristic import heuristic_ranking
from gpu.plan.kernel_selection.selector import KernelSelector, usable
from gpu.plan.tasks import Task
from gpu.providers import table
from gpu.providers.interface import Candidate, Ranking, Target

# The reasons that mean a kernel misbehaved, as opposed to being ruled out beforehand.
FAILURES = ("wrong_result", "drops_nan", "crashed", "stalled", "unstable", "uncompilable")
RULED_OUT = ("denied", "workspace")
# Of a costly provider, only the first few usable candidates are measured.
_MAX_COSTLY_CANDIDATES = 5
# What a step costs in a network beyond its time alone, where it follows itself and its code is cached.
_STEP_US = 0.5

# What was measured of each problem's candidates.
Measurements = Mapping[ConvProblem, Ranking]


def by_time(target: Target, measured: Measurements) -> KernelSelector:
    """The selector of the least total time. A fusion that was not measured is not used."""
    rank = cache(partial(tuned_ranking, target=target, measured=measured))
    return KernelSelector(rank, partial(measured_cost, target=target, measured=measured))


def measured_cost(task: Task, target: Target, measured: Measurements) -> float:
    """A step's microseconds with its fastest usable kernel. Only convolutions are timed; any other step is
    estimated as a launch and its bytes."""
    if not isinstance(problem := task.problem, ConvProblem):
        return _STEP_US + (1.5 + sum(operand.nbytes for operand in problem.operands().values()) / 2.5e6)
    if problem not in measured:
        return _STEP_US if len(task.nodes) == 1 else math.inf
    allowed = usable(target.screen(problem, candidate) for candidate in measured[problem])
    return _STEP_US + min((c.time_us for c in allowed if c.time_us is not None), default=math.inf)


def tuned_ranking(problem: Problem, target: Target, measured: Measurements) -> Ranking:
    """The measured candidates, the fastest first. A problem that was not measured is ranked by rule."""
    if not isinstance(problem, ConvProblem) or problem not in measured:
        return heuristic_ranking(problem, target)
    launches = table.triton_launches(problem, target)
    return fastest_first(
        target.screen(problem, replace(candidate, launch=launches.get(candidate.algorithm)))
        for candidate in measured[problem]
        if candidate.provider != "triton" or candidate.algorithm in launches
    )


def fastest_first(candidates: Iterable[Candidate]) -> Ranking:
    return tuple(sorted(candidates, key=lambda c: math.inf if c.rejected or c.time_us is None else c.time_us))


def is_complete(problem: ConvProblem, record: Ranking, target: Target) -> bool:
    """Whether a record leaves nothing to measure: it has every kernel that the limits now allow."""
    skipped = (candidate for candidate in record if candidate.rejected in RULED_OUT)
    if not all(target.limits.rejection(each.algorithm, each.workspace_bytes) for each in skipped):
        return False
    return table.triton_launches(problem, target).keys() <= {candidate.algorithm for candidate in record}


def to_measure(
    problem: ConvProblem, target: Target, record: Ranking
) -> tuple[list[Candidate], list[Candidate]]:
    """The candidates that a record lacks, and the record with those added that need no trial."""
    known = {candidate.algorithm: candidate for candidate in record if candidate.rejected not in RULED_OUT}
    wanted: dict[str, Candidate] = {}
    for provider in table.PROVIDERS:
        accepted = 0
        for offered in provider.candidates(problem, target):
            candidate = provider.examine(problem, offered, target, probe_nan=False)
            if candidate.algorithm not in known:
                (known if candidate.rejected else wanted)[candidate.algorithm] = candidate
            accepted += not candidate.rejected
            if provider.is_costly and accepted == _MAX_COSTLY_CANDIDATES:
                break
    return list(wanted.values()), list(known.values())


def with_times(ranking: Ranking, record: Ranking) -> Ranking:
    """A ranking in the same order, showing the times in a record."""
    times = {candidate.algorithm: candidate.time_us for candidate in record}
    return tuple(replace(candidate, time_us=times.get(candidate.algorithm)) for candidate in ranking)
