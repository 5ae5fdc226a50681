"""The model loader: plan, load, check, and again if need be, until precision and kernels both hold."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from gpu.errors import DeviceError, ModelError, OutOfMemoryError, RejectedModelError
from gpu.graph.ir import InputShapes
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Problem
from gpu.load.accuracy import WIDER, check_model, describe_failure, judge
from gpu.load.kernel_failures import Failed, FailedStepsError, plan_around, uncompiled, unlaunchable
from gpu.load.layer_precision import LayerWidener
from gpu.load.memory_limit import Planner, fit_memory_limit, requirements_of
from gpu.load.options import Options
from gpu.plan.budget import MemoryRequirement, footprint, mebibytes
from gpu.plan.kernel_selection import tuned
from gpu.plan.kernel_selection.heuristic import by_rule, heuristic_ranking
from gpu.plan.l2.policy import obstacle
from gpu.plan.planner import ModelRequest, PlannedModel, plan_model
from gpu.plan.program import AccuracyCheck
from gpu.plan.store.keys import kernels_key, program_key
from gpu.plan.store.records import KERNELS, REPLAYS, PlanStore
from gpu.plan.weights import TooLargeError
from gpu.progress import Progress
from gpu.providers.interface import Ranking, Target
from gpu.providers.limits import Limits
from gpu.runtime.context import ExecutionContext
from gpu.runtime.finite import kernels_of
from gpu.runtime.loaded_program import LoadedProgram, load_program
from gpu.runtime.model import LoadedModel, ModelInstance, load_weights
from gpu.runtime.subgraphs import SubgraphCache
from gpu.tuning.profile import profile
from gpu.tuning.stability import first_unstable_step, is_stable
from gpu.tuning.tuned_planner import TunedPlanner
from gpu.tuning.tuner import Tuner

log = logging.getLogger(__name__)


class _WeightOverflowError(Exception):
    """A model's weights overflow its 16-bit precision, which counts as a failed check."""

    def __init__(self, request: ModelRequest, cause: TooLargeError) -> None:
        self.name, self.check = request.name, judge(request, math.inf, str(cause))


@dataclass(frozen=True)
class ModelLoader:
    """Plans and loads models within the memory that `others`, the models already loaded, leave free."""

    contexts: Sequence[ExecutionContext]
    options: Options
    store: PlanStore | None
    others: Sequence[MemoryRequirement]
    progress: Progress
    _failed: Failed = field(default_factory=dict)

    @property
    def context(self) -> ExecutionContext:
        """The context in which models are checked and timed."""
        return self.contexts[0]

    def load(self, requests: Sequence[ModelRequest]) -> list[ModelInstance]:
        """Loads all the models or none. The caller closes the instances.

        Raises RejectedModelError for a model that no kernels or precision can serve.
        """
        tuner = self._tuner()
        widener = LayerWidener({request.name: request for request in requests}, self.store, self.progress)
        wanted = {name: widener.stored(name) for name in widener.asked}
        failed: dict[str, tuple[AccuracyCheck, ...]] = dict.fromkeys(wanted, ())
        while True:
            with ExitStack() as undo:
                try:
                    plans = self._plan(list(wanted.values()), tuner)
                    self._require_room(plans)
                    instances = [undo.enter_context(closing(self._instantiate(plan))) for plan in plans]
                    checks = {each.request.name: self._check(each, failed) for each in instances}
                except _WeightOverflowError as error:
                    instances, checks = [], {error.name: (error.check,)}
                except FailedStepsError as error:
                    name = error.planned.request.name
                    wanted[name] = self._avoiding(wanted[name], error)
                    continue
                if wrong := {name: own[0] for name, own in checks.items() if own and not own[0].passed}:
                    for name, check in wrong.items():
                        wanted[name] = widener.next_attempt(wanted[name], check) or _widened(
                            wanted[name], check
                        )
                        failed[name] += (check,)
                    continue
                if tuner and not self._are_stable(instances, tuner):
                    continue
                for instance in instances:
                    widener.keep(instance.request)
                    every = failed[instance.request.name] + checks[instance.request.name]
                    instance.model = replace(instance.model, checks=every, profiles=self._profile(instance))
                undo.pop_all()
                return instances

    def _avoiding(self, request: ModelRequest, error: FailedStepsError) -> ModelRequest:
        """The request to plan after some of its kernels have failed."""
        if error.failed.keys() <= self._failed.keys():
            raise RejectedModelError(request.name, "failed_kernel", str(error.cause))
        self._failed.update(error.failed)
        on_host = plan_around(error, self._target(error.planned.limits))
        return replace(request, network=request.network.with_on_host(on_host)) if on_host else request

    def _target(self, limits: Limits) -> Target:
        return replace(self.context.device.target(limits), failed=self._failed)

    def _tuner(self) -> Tuner | None:
        if (options := self.options).planner != "tuned":
            return None
        deadline = time.monotonic() + options.tune_seconds
        return Tuner(
            self.context.device,
            self.store,
            options.limits,
            deadline,
            options.stall_seconds,
            failed=self._failed,
        )

    def _plan(self, requests: Sequence[ModelRequest], tuner: Tuner | None) -> list[PlannedModel]:
        options, facts = self.options, self.context.device.l2
        # Under a limit the heuristic goes first, so that buckets which cannot stay are not tuned.
        passes: list[Planner] = [self._plan_by_rule] if not tuner or options.memory_limit is not None else []
        if tuner:
            pinnable = None if obstacle(options.l2_mode, facts) else facts
            passes.append(TunedPlanner(tuner, pinnable, options.keep_inputs, self.progress).plan)

        def plan(planner: Planner, request: ModelRequest, limits: Limits) -> PlannedModel:
            with _catching_overflow(request):
                return planner(request, limits)

        guarded = [partial(plan, planner) for planner in passes]
        return fit_memory_limit(guarded, requests, options.limits, self.others, options.memory_limit)

    def _plan_by_rule(self, request: ModelRequest, limits: Limits) -> PlannedModel:
        """Plans by the heuristic. Times that the store has are shown, but decide nothing."""
        target = self._target(limits)
        store = self.store if self.store and self.store.has_any(KERNELS) else None

        def rank(problem: Problem) -> Ranking:
            ranking = heuristic_ranking(problem, target)
            if (
                store
                and isinstance(problem, ConvProblem)
                and (record := store.peek(kernels_key(problem, target)))
            ):
                return tuned.with_times(ranking, record)
            return ranking

        self.progress("Planning", 0, 1)
        selectors = dict.fromkeys(request.network.graphs, by_rule(target, rank))
        planned = plan_model(request, target, selectors, keep_inputs=self.options.keep_inputs)
        self.progress("Planning", 1, 1)
        steps = (step for program in planned.programs for step in program.steps)
        own = {(step.problem, each.algorithm) for step in steps for each in step.ranking}
        return replace(
            planned, failed_kernels=Counter(self._failed[key][0] for key in own & self._failed.keys())
        )

    def _require_room(self, plans: Sequence[PlannedModel]) -> None:
        """Refuses plans that fit the limit only once the models that they replace are gone, and paged weights
        beyond the host's limit."""
        required = [*self.context.reservations.requirements, *requirements_of(plans)]
        if not (meanwhile := footprint(required, self.options.memory_limit)).fits:
            raise ModelError(
                f"loading it takes {mebibytes(meanwhile.total_bytes)} while the version that it replaces, "
                "and shapes that came after load, still hold theirs; unload one, or raise --memory-limit"
            )
        if (host_limit := self.options.host_limit) is not None and meanwhile.paged_bytes > host_limit:
            raise ModelError(
                f"the models' weights would take {mebibytes(meanwhile.paged_bytes)} of page-locked memory on "
                f"the host, over the limit of {mebibytes(host_limit)}; raise --host-weight-limit"
            )

    def _instantiate(self, planned: PlannedModel) -> ModelInstance:
        """Reserves a plan's memory, uploads its weights, compiles its kernels and captures its graphs."""
        with ExitStack() as stack:
            context, *others = [
                stack.enter_context(self.contexts[each.context].reserve(each))
                for each in planned.requirements
            ]
            subgraphs = stack.enter_context(closing(SubgraphCache(context, planned.request, planned.limits)))
            with _catching_overflow(planned.request):
                model = stack.enter_context(load_weights(context, planned))
            if failures := context.device.prepare(
                set().union(*map(kernels_of, planned.programs)), self.progress
            ):
                failed = uncompiled(context.device, planned.programs, failures, self._target(planned.limits))
                raise FailedStepsError(planned, failed, next(iter(failures.values()))[1])
            with model.resident():
                programs, *copies = [
                    self._capture(each, model, subgraphs, stack) for each in (context, *others)
                ]
            return ModelInstance(model, context, programs, stack.pop_all(), subgraphs, copies)

    def _capture(
        self, context: ExecutionContext, model: LoadedModel, subgraphs: SubgraphCache, stack: ExitStack
    ) -> dict[InputShapes, LoadedProgram]:
        planned, programs = model.planned, {}
        try:
            for program in planned.programs:
                loaded = stack.enter_context(load_program(context, program, model.weights, 0, subgraphs.run))
                programs[program.shapes] = loaded
                self.progress("Capturing graphs", len(programs), len(planned.programs))
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            failed = unlaunchable(context, planned.programs, model.weights)
            raise FailedStepsError(planned, failed, error) from error
        if model.paged:
            context.stream.synchronize()  # a capture may have run the steps once
        return programs

    def _check(
        self, instance: ModelInstance, failed: Mapping[str, Sequence[AccuracyCheck]]
    ) -> tuple[AccuracyCheck, ...]:
        if not self.options.check:
            return ()
        with instance.model.resident():
            return (check_model(instance, bool(failed[instance.request.name])),)

    def _are_stable(self, instances: Sequence[ModelInstance], tuner: Tuner) -> bool:
        """Whether each program repeats its bits. If not, its first unstable kernel is quarantined."""
        programs = [(each.model, loaded) for each in instances for loaded in each.programs.values()]
        store, replays = self.store, self.options.replays
        for done, (model, loaded) in enumerate(programs):
            planned = model.planned
            key = program_key(REPLAYS, loaded.program, planned.request.precision)
            if store and ((store.peek if planned.has_outdated_kernels else store.find)(key) or 0) >= replays:
                continue
            self.progress(f"Replaying each program {replays:,} times", done, len(programs))
            with model.resident():
                is_repeatable = is_stable(loaded, replays)
                step = None if is_repeatable else first_unstable_step(loaded, replays)
            if not is_repeatable:
                if step is None or not isinstance(step.problem, ConvProblem):
                    raise DeviceError(
                        f"the program for {loaded.program.shape} gives different bits from run to run"
                    )
                tuner.quarantine(
                    step.problem, step.choice, "unstable", f"its bits changed within {replays:,} replays"
                )
                return False
            if store:
                store.save(key, replays)
        return True

    def _profile(self, instance: ModelInstance) -> dict[str, tuple[float, ...]]:
        if not self.options.profile:
            return {}
        programs, precision = instance.programs.values(), instance.request.precision
        with instance.model.resident():
            times = {each.program.shape: profile(each, precision, self.store) for each in programs}
        return {shape: steps for shape, steps in times.items() if steps}


def _widened(request: ModelRequest, failed: AccuracyCheck) -> ModelRequest:
    if request.precision not in WIDER:
        raise RejectedModelError(request.name, "failed_check", describe_failure(failed))
    log.warning(
        "%s runs in %s instead, since %s.", request.name, WIDER[request.precision], describe_failure(failed)
    )
    kept = {
        name: precision
        for name, precision in request.layer_precisions.items()
        if request.layer_reasons.get(name, "configured") == "configured" and precision is not Precision.INT8
    }
    return replace(
        request, precision=WIDER[request.precision], layer_precisions=kept, layer_reasons={}, scales={}
    )


@contextmanager
def _catching_overflow(request: ModelRequest) -> Iterator[None]:
    try:
        yield
    except TooLargeError as error:
        if request.precision.math.itemsize > 2:
            raise
        raise _WeightOverflowError(request, error) from error
