"""Planning a model on a device, by rule or by measurement."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

from gpu.errors import InputError, ModelError
from gpu.graph.ir import format_shapes
from gpu.graph.network import Network
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan import fusion, heuristic, selection, subjects, tuned
from gpu.plan.limits import Limits
from gpu.plan.planner import Selection, WeightArena, build_program, lay_out_weights
from gpu.plan.program import Choice, Program
from gpu.plan.store import KERNELS, WINNERS, PlanStore
from gpu.plan.tasks import Lowered, lower
from gpu.plan.weights import ConvWeights
from gpu.progress import Progress
from gpu.runtime.arenas import uploaded
from gpu.runtime.device import Device
from gpu.runtime.refine import Contest, contenders
from gpu.runtime.tuner import Tuner


@dataclass(frozen=True)
class ModelRequest:
    """With no `tolerance`, the precision's own applies. `max_shapes` bounds those that come after load."""

    name: str
    network: Network
    precision: Precision
    tolerance: float | None = None
    max_shapes: int = 64


@dataclass(frozen=True)
class PlannedModel:
    programs: tuple[Program, ...]
    weights: ConvWeights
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
    weights = ConvWeights(request.precision)
    graphs = _lower_all(request, weights)
    needs = [_convolutions(lowered) for lowered in graphs]
    problems = dict.fromkeys(problem for need in needs for problem in need)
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

    selections: list[Selection] = []
    measured = [index for index, need in enumerate(needs) if tuner and records.keys() >= set(need)]
    for index, lowered in enumerate(graphs):
        if index in measured:
            selections.append(selection.by_time(lowered, device.chip, limits, choose))
        else:
            selections.append(selection.by_rule(lowered, device.chip, limits, choose, heuristic.worth_fusing))
        progress("Planning", len(selections), len(graphs))
    arena = lay_out_weights(selections)
    with ExitStack() as stack:
        address = cache(lambda: stack.enter_context(uploaded(device, arena)))

        def contest(done: int, deadline: float) -> Contest:
            progress("Timing kernels in place", done, len(measured))
            return Contest(device, arena, address(), deadline)

        for done, index in enumerate(measured):
            if tuner:
                selections[index] = _refined(tuner, selections[index], partial(contest, done, tuner.deadline))
    rejections = (ranked.rejected for problem in problems for ranked in records.get(problem, ()))
    return PlannedModel(
        tuple(build_program(chosen, arena) for chosen in selections),
        weights,
        arena,
        Counter(reason for reason in rejections if reason and reason in tuned.FAILURES),
    )


def _lower_all(request: ModelRequest, weights: ConvWeights) -> Sequence[Lowered]:
    graphs = []
    for shapes, graph in request.network.graphs.items():
        try:
            graphs.append(lower(graph, weights))
        except InputError as error:
            raise ModelError(
                f"{request.name} is too large at {format_shapes(shapes)}: {error}; lower --max-batch-size"
            ) from error
    return graphs


def _convolutions(lowered: Lowered) -> list[ConvProblem]:
    tasks = (task for starts in fusion.options(lowered.tasks) for task in starts)
    return [task.problem for task in tasks if isinstance(task.problem, ConvProblem)]


def _refined(tuner: Tuner, chosen: Selection, contest: Callable[[], Contest]) -> Selection:
    """The store keeps each program's winners in place. One that is ruled out later yields to the fastest."""
    store = tuner.store
    usable: dict[Problem, list[Choice]] = {
        p: tuner.usable(p) for p in chosen.choices if isinstance(p, ConvProblem)
    }
    steps = subjects.of_steps([task.problem for task in chosen.tasks])
    # Winners of a contest that some kernels were kept out of must not stand for the open one.
    rankings = (ranked for choice in chosen.choices.values() for ranked in choice.ranking)
    barred = sorted({ranked.algorithm for ranked in rankings if ranked.rejected in tuned.RULED_OUT})
    subject = steps | ({"without": barred} if barred else {})
    winners = store and (store.peek(WINNERS, steps) or store.find(WINNERS, subject))
    if isinstance(winners, tuple):
        named = dict(zip(usable, winners, strict=False))
        kept = {p: c for p, choices in usable.items() for c in choices if c.algorithm == named.get(p)}
        return replace(chosen, choices={**chosen.choices, **kept})
    best = contest().refine(chosen, {problem: contenders(choices) for problem, choices in usable.items()})
    if store and time.monotonic() < tuner.deadline:
        store.save(WINNERS, subject, tuple(best.choices[problem].algorithm for problem in usable))
    return best
