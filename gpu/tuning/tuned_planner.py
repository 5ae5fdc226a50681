"""The tuned planner: measure each problem, plan by time, and tune each program end to end."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

from gpu.graph.ir import InputShapes
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.fusion import convolution_problems
from gpu.plan.kernel_selection import tuned
from gpu.plan.kernel_selection.heuristic import by_rule
from gpu.plan.kernel_selection.selector import KernelSelector
from gpu.plan.l2.policy import L2Facts
from gpu.plan.planner import ModelRequest, PlannedModel, lower, plan_model
from gpu.plan.program import Program
from gpu.plan.store.keys import tuned_model_key, winners_keys
from gpu.plan.store.records import MissingRecordError, RecordKey
from gpu.plan.weight_arena import WeightArena
from gpu.progress import Progress
from gpu.providers.limits import Limits
from gpu.runtime.weights import upload_weights
from gpu.tuning.end_to_end import EndToEndTuner, Winners, winners_of
from gpu.tuning.outdated import outdated_selectors
from gpu.tuning.tuner import Tuner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TunedPlanner:
    """Plans by measured time. With `pinnable` facts, programs are also tuned with their weights pinned."""

    tuner: Tuner
    pinnable: L2Facts | None
    keep_inputs: bool
    progress: Progress

    def plan(self, request: ModelRequest, limits: Limits) -> PlannedModel:
        tuner = replace(self.tuner, limits=limits)
        problems = {
            shapes: convolution_problems(lower(request, shapes)[1]) for shapes in request.network.graphs
        }
        every = dict.fromkeys(itertools.chain(*problems.values()))
        try:
            tuner.measure(every, self.progress)
            planned = self._plan_by_time(request, tuner, problems)
        except MissingRecordError:
            if not (selectors := outdated_selectors(request, tuner, bool(self.pinnable), self.progress)):
                raise
            planned = plan_model(request, tuner.target, selectors, keep_inputs=self.keep_inputs)
            planned = replace(planned, has_outdated_kernels=True)
        rejected: dict[tuple[Problem, str], str | None] = {
            (p, each.algorithm): each.rejected for p in every for each in tuner.measured.get(p, ())
        }
        rejected |= {key: reason for key, (reason, _) in tuner.failed.items() if key[0] in every}
        failures = Counter(reason for reason in rejected.values() if reason and reason in tuned.FAILURES)
        return replace(planned, failed_kernels=failures)

    def _plan_by_time(
        self, request: ModelRequest, tuner: Tuner, problems: Mapping[InputShapes, Collection[ConvProblem]]
    ) -> PlannedModel:
        target = tuner.target
        by_time = tuned.by_time(target, tuner.measured)
        # A shape that the time for tuning did not cover is fused by rule.
        measured = [shapes for shapes, needed in problems.items() if tuner.measured.keys() >= set(needed)]
        selectors = {s: by_time if s in measured else by_rule(target, by_time.rank) for s in problems}
        draft = plan_model(request, target, selectors)
        with ExitStack() as stack:

            @cache
            def end_to_end() -> EndToEndTuner:
                weights = stack.enter_context(upload_weights(tuner.device, draft.arena))
                return EndToEndTuner(tuner.device, draft, target, weights, tuner.deadline)

            for done, (shapes, program) in enumerate(zip(problems, draft.programs, strict=True)):
                if shapes not in measured:
                    continue
                for pinned in [None, self.pinnable] if self.pinnable else [None]:
                    if pinned and not _gains_from_pinning(program, selectors[shapes], draft.arena, pinned):
                        continue
                    winners = _stored_winners(request, tuner, program, pinned)
                    if winners is None:
                        self.progress("Timing kernels in place", done, len(problems))
                        winners = end_to_end().tune(shapes, selectors[shapes], pinned)
                        _save_winners(request, tuner, program, pinned, winners)
                    selectors[shapes] = replace(by_time, winners=winners)
                _note_tuned(request, tuner, shapes)
        return plan_model(request, target, selectors, keep_inputs=self.keep_inputs)


def _gains_from_pinning(
    program: Program, selector: KernelSelector, arena: WeightArena, facts: L2Facts
) -> bool:
    """Whether a program has layers of cuDNN's, and weights that could be pinned beside its activations."""
    if arena.nbytes > min(facts.max_set_aside_bytes, facts.cache_bytes - program.activation_bytes):
        return False
    choices = map(selector.choose, winners_of(program))
    return any(choice and choice.provider == "cudnn" for choice in choices)


def _winners_keys(
    request: ModelRequest, tuner: Tuner, program: Program, pinned: L2Facts | None
) -> list[RecordKey[tuple[str, ...]]]:
    """The keys of a program's winners: among all kernels, and among those that the limits allow."""
    problems, rankings = [step.problem for step in program.steps], (step.ranking for step in program.steps)
    return winners_keys(problems, itertools.chain(*rankings), request.precision, tuner.target, bool(pinned))


def _stored_winners(
    request: ModelRequest, tuner: Tuner, program: Program, pinned: L2Facts | None
) -> Winners | None:
    if not tuner.store:
        return None
    *unlimited, key = _winners_keys(request, tuner, program, pinned)
    names = next(filter(None, map(tuner.store.peek, unlimited)), None) or tuner.store.find(key)
    return None if names is None else dict(zip(winners_of(program), names, strict=False))


def _save_winners(
    request: ModelRequest, tuner: Tuner, program: Program, pinned: L2Facts | None, winners: Winners
) -> None:
    if tuner.store and time.monotonic() < tuner.deadline:
        tuner.store.save(_winners_keys(request, tuner, program, pinned)[-1], tuple(winners.values()))


def _note_tuned(request: ModelRequest, tuner: Tuner, shapes: InputShapes) -> None:
    if not (store := tuner.store) or store.frozen or time.monotonic() > tuner.deadline:
        return
    if store.peek(key := tuned_model_key(request, shapes, tuner.target)) is None:
        store.save(key, request.name)
