"""Planning a model on a device, by rule or by measurement."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

from gpu.graph.network import Network
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan import fusion, heuristic, selection, subjects, tuned
from gpu.plan.limits import Limits
from gpu.plan.planner import Selection, WeightArena, build_program, lay_out_weights, lower_network
from gpu.plan.program import Choice, Program
from gpu.plan.store import KERNELS, WINNERS, PlanStore
from gpu.plan.tasks import Task
from gpu.progress import Progress
from gpu.runtime.arenas import uploaded
from gpu.runtime.device import Device
from gpu.runtime.refine import Contest, contenders
from gpu.runtime.tuner import Tuner

_Options = Sequence[Sequence[Task]]


@dataclass(frozen=True)
class ModelRequest:
    name: str
    network: Network
    precision: Precision


@dataclass(frozen=True)
class PlannedModel:
    programs: tuple[Program, ...]
    arena: WeightArena
    failed_kernels: Mapping[str, int]


def plan_model(
    device: Device,
    request: ModelRequest,
    limits: Limits,
    store: PlanStore | None,
    tuner: Tuner | None,
    progress: Progress,
) -> PlannedModel:
    options = {
        batch: fusion.options(tasks)
        for batch, tasks in lower_network(request.network, request.precision).items()
    }
    problems = dict.fromkeys(problem for starts in options.values() for problem in _convolutions(starts))
    if tuner:
        tuner.measure([problem for problem in problems if problem not in tuner.records], progress)
    records = tuner.records if tuner else {}

    @cache
    def choose(problem: ConvProblem) -> Choice | None:
        if tuner and problem in records:
            return next(iter(tuner.usable(problem)), None)
        choice = heuristic.choose(problem, device.chip, device.rank, limits)
        record = store.peek(KERNELS, subjects.of_problem(problem)) if store else None
        return tuned.with_times(choice, record) if choice and record else choice

    selections: dict[int, Selection] = {}
    measured = [
        batch for batch, starts in options.items() if tuner and records.keys() >= set(_convolutions(starts))
    ]
    for batch, starts in options.items():
        if batch in measured:
            selections[batch] = selection.by_time(starts, choose)
        else:
            selections[batch] = selection.by_rule(
                starts, choose, partial(heuristic.worth_fusing, chip=device.chip)
            )
        progress("Planning", len(selections), len(options))
    arena = lay_out_weights(list(selections.values()))
    if tuner:
        selections |= _refined(
            tuner, request.network, {batch: selections[batch] for batch in measured}, arena, progress
        )
    programs = (
        build_program(batch, request.network.graphs[batch], chosen, arena)
        for batch, chosen in selections.items()
    )
    rejections = (ranked.rejected for problem in problems for ranked in records.get(problem, ()))
    return PlannedModel(
        tuple(programs),
        arena,
        Counter(reason for reason in rejections if reason and reason in tuned.FAILURES),
    )


def _convolutions(options: _Options) -> list[ConvProblem]:
    return [task.problem for tasks in options for task in tasks if isinstance(task.problem, ConvProblem)]


def _refined(
    tuner: Tuner,
    network: Network,
    selections: Mapping[int, Selection],
    arena: WeightArena,
    progress: Progress,
) -> dict[int, Selection]:
    """The store keeps each program's winners in place. One that is ruled out later yields to the fastest."""
    store, results = tuner.store, {}
    with ExitStack() as stack:
        weights = cache(lambda: stack.enter_context(uploaded(tuner.device, arena)))
        for done, (batch, chosen) in enumerate(selections.items()):
            usable: dict[Problem, list[Choice]] = {
                p: tuner.usable(p) for p in chosen.choices if isinstance(p, ConvProblem)
            }
            steps = subjects.of_steps([task.problem for task in chosen.tasks])
            # Winners of a contest that some kernels were kept out of must not stand for the open one.
            barred = sorted(
                {
                    r.algorithm
                    for c in chosen.choices.values()
                    for r in c.ranking
                    if r.rejected in tuned.RULED_OUT
                }
            )
            subject = steps | ({"without": barred} if barred else {})
            winners = store and (store.peek(WINNERS, steps) or store.find(WINNERS, subject))
            if isinstance(winners, tuple):
                named = dict(zip(usable, winners, strict=False))
                kept = {p: c for p, choices in usable.items() for c in choices if c.algorithm == named.get(p)}
                results[batch] = replace(chosen, choices={**chosen.choices, **kept})
                continue
            progress("Timing kernels in place", done, len(selections))
            contest = Contest(tuner.device, batch, network.graphs[batch], arena, weights(), tuner.deadline)
            results[batch] = best = contest.refine(
                chosen, {p: contenders(choices) for p, choices in usable.items()}
            )
            if store and time.monotonic() < tuner.deadline:
                store.save(WINNERS, subject, tuple(best.choices[problem].algorithm for problem in usable))
    return results
