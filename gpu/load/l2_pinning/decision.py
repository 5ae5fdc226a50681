"""Deciding how a device's models pin: from the mode, the plan store, or trials."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpu.errors import DeviceError, OutOfMemoryError
from gpu.load.options import Options
from gpu.plan.l2 import schemes, verdict
from gpu.plan.l2.policy import L2Facts, L2Policy, L2Scheme, SchemeResult, obstacle
from gpu.plan.store.keys import is_about_same_models, l2_key
from gpu.plan.store.records import L2_RESULTS, PlanStore, RecordKey
from gpu.progress import Progress
from gpu.runtime.context import ExecutionContext
from gpu.runtime.model import ModelInstance
from gpu.tuning.l2_trials import L2Timer, measure_schemes

log = logging.getLogger(__name__)

_SEARCH_SECONDS = 1.5
_FINAL_SECONDS = 1.0
_MIN_SEARCH_ROUNDS = 2

Instances = Mapping[str, ModelInstance]


@dataclass(frozen=True)
class L2Decider:
    """Makes the L2 policy for a set of models. Nothing may be pinned while it measures."""

    context: ExecutionContext
    options: Options
    store: PlanStore | None

    def decide(self, facts: L2Facts, instances: Instances, progress: Progress, may_refuse: bool) -> L2Policy:
        """If it `may_refuse`, `auto` raises MissingRecordError for models that a frozen store never saw."""
        mode, budget = self.options.l2_mode, self.options.l2_budget
        if blocked := obstacle(mode, facts):
            return L2Policy(mode, *blocked)
        if not (demands := [instance.model.planned.l2_demand for instance in instances.values()]):
            return L2Policy(mode, "no_gain", "no model is on the GPU")
        try:
            step_bytes = self._smallest_grant(facts)
        except DeviceError as error:
            return L2Policy(mode, "not_granted", f"the driver refused to set any of the L2 aside: {error}")
        if not step_bytes or budget == 0:
            return L2Policy(mode, "not_granted", "the request set nothing aside")
        programs = [
            (instance.request, each.program) for instance in instances.values() for each in instance.buckets
        ]
        key = l2_key(programs, mode, budget)
        if mode == "on":
            scheme = schemes.forced(facts, demands, budget, step_bytes)
            return _forced(scheme, instances, self._results(key, facts, instances, [scheme], progress))
        tried = schemes.candidates(facts, demands, budget, step_bytes)
        if results := self._results(key, facts, instances, tried, progress):
            return verdict.decide(results, _priorities(instances))
        if self.store and self.store.frozen:
            if self._is_outdated(self.store, key, instances):
                detail = "it was measured with other kernels, and the plans are frozen"
                return L2Policy(mode, "no_gain", detail, outdated=True)
            if may_refuse:
                self.store.find(key)
        return L2Policy(mode, "no_gain", "it was not measured, as the plans are frozen or the GPU is full")

    def _smallest_grant(self, facts: L2Facts) -> int:
        """The step in which the driver sizes the set-aside."""
        with (device := self.context.device).lock:
            granted = device.resize_set_aside(1)
            device.resize_set_aside(facts.default_set_aside_bytes)
        return granted

    def _results(
        self,
        key: RecordKey[tuple[SchemeResult, ...]],
        facts: L2Facts,
        instances: Instances,
        tried: Sequence[L2Scheme],
        progress: Progress,
    ) -> tuple[SchemeResult, ...]:
        """The trials from the store, or else measured: all schemes briefly, then the best few thoroughly."""
        if (store := self.store) and (stored := (store.peek if store.frozen else store.find)(key)):
            return tuple(replace(each, scheme=_within_arenas(each.scheme, instances)) for each in stored)
        if store and store.frozen:
            return ()
        searched: list[SchemeResult] = []
        with suppress(OutOfMemoryError), closing(L2Timer(self.context, facts)) as timer:
            if tried[1:]:
                report = partial(progress, "Searching ways to pin")
                found = measure_schemes(timer, instances, tried, _MIN_SEARCH_ROUNDS, _SEARCH_SECONDS, report)
                searched = [SchemeResult(scheme, trials, False) for scheme, trials in found.items()]
                tried = verdict.finalists(searched, _priorities(instances))
            report = partial(progress, "Measuring L2 pinning")
            found = measure_schemes(timer, instances, tried, verdict.MIN_FINAL_ROUNDS, _FINAL_SECONDS, report)
            results = (*searched, *(SchemeResult(scheme, trials, True) for scheme, trials in found.items()))
            if store:
                store.save(key, results)
            return results
        return ()

    @staticmethod
    def _is_outdated(store: PlanStore, key: RecordKey[Any], instances: Instances) -> bool:
        """Whether the store has trials of these models that were made with other kernels."""
        if any(instance.model.planned.has_outdated_kernels for instance in instances.values()):
            return True
        return any(is_about_same_models(subject, key.subject) for subject in store.subjects(L2_RESULTS))


def _within_arenas(scheme: L2Scheme, instances: Instances) -> L2Scheme:
    """A stored scheme with no window past the end of its weights, which another release may have padded."""
    shares = []
    for share in scheme.shares:
        nbytes = min(share.weights.nbytes, instances[share.model].model.planned.arena.nbytes)
        shares.append(replace(share, weights=replace(share.weights, nbytes=nbytes)))
    return replace(scheme, shares=tuple(shares))


def _forced(scheme: L2Scheme, instances: Instances, results: tuple[SchemeResult, ...]) -> L2Policy:
    trials, detail = results[0].trials if results else (), "--l2-pinning is on"
    if loss := verdict.worst_loss(trials):
        detail += f", although it is {loss}"
        log.warning("%s. --l2-pinning auto does not pin where that loses.", detail)
    largest = {
        name: max(each.program.batch for each in instance.buckets) for name, instance in instances.items()
    }
    return L2Policy("on", "forced", detail, scheme, trials, largest, results)


def _priorities(instances: Instances) -> dict[str, int]:
    return {name: instance.request.l2_priority for name, instance in instances.items()}
