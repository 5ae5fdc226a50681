"""Planning and loading models, again if need be, until their precision and their kernels hold."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from gpu.errors import DeviceError
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem
from gpu.plan import subjects
from gpu.plan.budget import Need
from gpu.plan.limits import Limits
from gpu.plan.program import Check
from gpu.plan.store import REPLAYS, PlanStore
from gpu.plan.weights import TooLargeError
from gpu.progress import Progress
from gpu.runtime.accuracy import check_model, must_widen, verdict
from gpu.runtime.arenas import SharedArenas, recorded, uploaded
from gpu.runtime.finite import kernels_of
from gpu.runtime.fitting import fit
from gpu.runtime.loaded import LoadedModel
from gpu.runtime.options import Options
from gpu.runtime.planning import ModelRequest, PlannedModel, Planner
from gpu.runtime.stability import first_unstable_step, is_stable
from gpu.runtime.tuner import Tuner


@dataclass(frozen=True)
class Settled:
    """Closing `resources` unloads it."""

    planned: PlannedModel
    model: LoadedModel
    checks: tuple[Check, ...]
    resources: ExitStack


class _OverflowError(Exception):
    def __init__(self, request: ModelRequest, cause: TooLargeError) -> None:
        self.name, self.check = request.name, verdict(request, math.inf, str(cause))


@dataclass(frozen=True)
class Settler:
    """`others` are the needs of the models that stay on the device."""

    shared: SharedArenas
    options: Options
    store: PlanStore | None
    others: Sequence[Need]
    progress: Progress

    def settle(
        self, requests: Sequence[ModelRequest], require_room: Callable[[Sequence[Need]], None]
    ) -> list[Settled]:
        options, tuner = self.options, None
        if options.planner == "tuned":
            deadline = time.monotonic() + options.tune_seconds
            tuner = Tuner(self.shared.device, self.store, options.limits, deadline, options.stall_seconds)
        wanted = {request.name: request for request in requests}
        failed: dict[str, tuple[Check, ...]] = dict.fromkeys(wanted, ())
        while True:
            with ExitStack() as undo:
                try:
                    plans = self._plan(list(wanted.values()), tuner)
                    require_room([planned.need for planned in plans])
                    loaded = [self._load(planned, undo) for planned in plans]
                    checks = {settled.planned.request.name: settled.checks for settled in loaded}
                except _OverflowError as error:
                    loaded, checks = [], {error.name: (error.check,)}
                widened = [name for name in checks if must_widen(wanted[name], checks[name])]
                for name in widened:
                    wanted[name], failed[name] = replace(wanted[name], precision=Precision.TF32), checks[name]
                if not widened and (not tuner or self._all_stable(loaded, tuner)):
                    undo.pop_all()
                    return [replace(s, checks=failed[s.planned.request.name] + s.checks) for s in loaded]

    def _plan(self, requests: Sequence[ModelRequest], tuner: Tuner | None) -> list[PlannedModel]:
        planner = Planner(self.shared.device, self.options, self.store, None, self.progress)
        planners = [planner]
        if tuner:
            # Under a limit the heuristic goes first, so that buckets which cannot stay are not tuned.
            planners = planners * (self.options.memory_limit is not None) + [replace(planner, tuner=tuner)]
        plans = [partial(_plan_one, each) for each in planners]
        return fit(plans, requests, self.options.limits, self.others, self.options.memory_limit)

    def _load(self, planned: PlannedModel, undo: ExitStack) -> Settled:
        device, stack, loaded = self.shared.device, undo.enter_context(ExitStack()), {}
        stack.enter_context(self.shared.claim(planned.need))
        with _overflow_of(planned.request):
            weights = stack.enter_context(uploaded(device, planned.arena))
        device.require(set().union(*map(kernels_of, planned.programs)), self.progress)
        for program in planned.programs:
            loaded[program.shapes] = stack.enter_context(
                recorded(device, program, self.shared.beside(weights))
            )
            self.progress("Capturing graphs", len(loaded), len(planned.programs))
        model = LoadedModel(weights, planned.arena.nbytes, loaded)
        checks = (check_model(planned.request, model),) if self.options.check else ()
        return Settled(planned, model, checks, stack)

    def _all_stable(self, models: Iterable[Settled], tuner: Tuner) -> bool:
        """If a program's bits change between replays, its first unstable kernel is quarantined."""
        programs = [program for settled in models for program in settled.model.programs.values()]
        store, replays = self.store, self.options.replays
        for done, loaded in enumerate(programs):
            subject = subjects.of_program(loaded.program)
            if store and (store.find(REPLAYS, subject) or 0) >= replays:
                continue
            self.progress(f"Replaying each program {replays:,} times", done, len(programs))
            if not is_stable(loaded, replays):
                step = first_unstable_step(loaded, replays)
                problem = step and step.problem
                if step is None or not isinstance(problem, ConvProblem) or problem not in tuner.records:
                    shape = loaded.program.shape
                    raise DeviceError(f"the program for {shape} gives different bits from run to run")
                tuner.quarantine(
                    problem, step.choice, "unstable", f"its bits changed within {replays:,} replays"
                )
                return False
            if store:
                store.save(REPLAYS, subject, replays)
        return True


def _plan_one(planner: Planner, request: ModelRequest, limits: Limits) -> PlannedModel:
    with _overflow_of(request):
        return planner.plan(request, limits)


@contextmanager
def _overflow_of(request: ModelRequest) -> Iterator[None]:
    """Weights that overflow 16 bits count as a failed check."""
    try:
        yield
    except TooLargeError as error:
        if request.precision.itemsize > 2:
            raise
        raise _OverflowError(request, error) from error
