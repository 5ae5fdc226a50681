"""Planning from a frozen store whose records were measured with other kernels or libraries.

Such a store cannot be measured again, and an upgrade must not stop its server. So each step keeps its old
winner if that still exists and passes the correctness check, and gets the heuristic's kernel otherwise. Old
times serve only to tell which steps and kernels had won. They are never compared with new ones, or shown.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpu.graph.ir import InputShapes
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.fusion import cheapest_cover, convolution_problems
from gpu.plan.kernel_selection import tuned
from gpu.plan.kernel_selection.heuristic import by_rule, heuristic_ranking
from gpu.plan.kernel_selection.selector import KernelSelector, usable
from gpu.plan.planner import ModelRequest, lower
from gpu.plan.store.keys import kernels_key, tuned_model_key, winners_keys
from gpu.plan.store.records import FORMAT_VERSION, PlanStore
from gpu.plan.tasks import Task
from gpu.progress import Progress
from gpu.providers.interface import Candidate, Ranking, Target
from gpu.providers.table import find_candidate
from gpu.tuning.trials import TrialJob
from gpu.tuning.tuner import Tuner


def outdated_selectors(
    request: ModelRequest, tuner: Tuner, may_pin: bool, progress: Progress
) -> dict[InputShapes, KernelSelector] | None:
    """A selector for each of a model's shapes. None if one was never tuned, or if nothing is outdated."""
    store, target, graphs = tuner.store, tuner.target, request.network.graphs
    if not store or all(
        store.peek(tuned_model_key(request, shapes, target)) is not None for shapes in graphs
    ):
        return None
    old = {}
    for shapes in graphs:
        if (steps := _old_steps(request, shapes, store, target, may_pin)) is None:
            return None
        old[shapes] = steps
    kept = _verified(
        {(task.problem, name) for steps in old.values() for task, name in steps if name}, tuner, progress
    )
    return {shapes: _selector(steps, kept, target) for shapes, steps in old.items()}


def _old_steps(
    request: ModelRequest, shapes: InputShapes, store: PlanStore, target: Target, may_pin: bool
) -> list[tuple[Task, str | None]] | None:
    """The steps that a tuning had chosen for a shape, each with its algorithm. None if there was none."""
    options, found = lower(request, shapes)[1], []
    # Tuning other models may have left newer records of some layers, which would give other steps.
    for formats in ((FORMAT_VERSION, 1), (1,)):
        records = {
            p: store.outdated(kernels_key(p, target), formats) for p in set(convolution_problems(options))
        }
        rankings = {p: [target.screen(p, each) for each in record] for p, record in records.items() if record}
        measured = {problem: tuned.fastest_first(ranking) for problem, ranking in rankings.items()}
        tasks = cheapest_cover(options, partial(tuned.measured_cost, target=target, measured=measured))
        problems = [task.problem for task in tasks]
        convolutions = dict.fromkeys(problem for problem in problems if isinstance(problem, ConvProblem))
        candidates = [each for problem in convolutions for each in measured.get(problem, ())]
        keys = [
            key
            for pinned in ((True, False) if may_pin else (False,))
            for key in winners_keys(problems, candidates, request.precision, target, pinned)
        ]
        names = next((names for key in keys if (names := store.outdated(key, formats)) is not None), None)
        winners: dict[Problem, str] = {
            problem: allowed[0].algorithm
            for problem in convolutions
            if (allowed := usable(measured.get(problem, ())))
        }
        winners |= zip(convolutions, names or (), strict=False)
        found.append([(task, winners.get(task.problem)) for task in tasks])
        if names is not None:
            return found[-1]
    # No winners are of these steps. If the model was tuned all the same, this release plans it differently.
    is_noted = store.outdated(tuned_model_key(request, shapes, target)) is not None
    return found[0] if is_noted or _was_served_by_format_1(request, shapes, store, target) else None


def _was_served_by_format_1(
    request: ModelRequest, shapes: InputShapes, store: PlanStore, target: Target
) -> bool:
    """Whether release 0.1.0 may have served a model from this store with other steps, in tf32 after a failed
    check, or on the CPU. Its format has no note of the models that were tuned."""
    if not store.has_format(1):
        return False
    folded = request.network.folded
    convolutions = [node for node in folded.nodes if "Conv" in node.op_type]
    plain = (
        folded.constants.get(n.inputs[1]) for n in convolutions if n.op_type in ("Conv", "ConvTranspose")
    )
    if convolutions and not any(weight is not None and weight.ndim <= 4 for weight in plain):
        return True
    precisions = {
        request.precision,
        Precision.TF32 if request.precision is Precision.FP32 else request.precision,
    }
    return any(
        store.outdated(kernels_key(starts[0].problem, target), (1,))
        for precision in precisions
        for starts in lower(replace(request, precision=precision), shapes)[1]
        if isinstance(starts[0].problem, ConvProblem)
    )


def _verified(
    winners: Collection[tuple[Problem, str]], tuner: Tuner, progress: Progress
) -> dict[tuple[Problem, str], Candidate]:
    """The old winners that are still offered and right. Only one whose own record is current has a time."""
    kept: dict[tuple[Problem, str], Candidate] = {}
    unchecked, target = defaultdict(list), tuner.target
    for problem, name in winners:
        candidate = find_candidate(problem, name, target)
        if not candidate or candidate.rejected or not isinstance(problem, ConvProblem):
            continue
        record = tuner.store and tuner.store.peek(kernels_key(problem, target))
        if current := next((each for each in usable(record or ()) if each.algorithm == name), None):
            kept[problem, name] = replace(current, launch=candidate.launch)
        else:
            unchecked[problem].append(candidate)
    jobs = [TrialJob(problem, tuple(candidates), is_timed=False) for problem, candidates in unchecked.items()]
    # The check is no tuning, so --tune-budget does not bound it.
    for problem, results in replace(tuner, deadline=math.inf).run(jobs, progress) if jobs else ():
        for candidate in results:
            if candidate.rejected:
                tuner.failed[problem, candidate.algorithm] = candidate.rejected, candidate.detail
            else:
                kept[problem, candidate.algorithm] = candidate
    return kept


def _selector(
    steps: Sequence[tuple[Task, str | None]], kept: Mapping[tuple[Problem, str], Candidate], target: Target
) -> KernelSelector:
    """A selector that prefers the steps whose winners were kept, and goes by rule for the rest."""
    winners = {
        task.problem: kept[task.problem, name]
        for task, name in steps
        if name and (task.problem, name) in kept
    }

    def rank(problem: Problem) -> Ranking:
        return (winners[problem],) if problem in winners else heuristic_ranking(problem, target)

    rules, preferred = by_rule(target, rank), {task.nodes for task, _ in steps if task.problem in winners}
    # The reward is larger than any saving in steps, so that no fusion by rule displaces a kept step.
    return KernelSelector(
        rules.rank, lambda task: -len(steps) if task.nodes in preferred else rules.cost(task)
    )
