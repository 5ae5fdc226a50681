"""Start-up on one device, top to bottom: plan, allocate, upload, capture, check, pin."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gpu.errors import DeviceError
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem
from gpu.plan import subjects
from gpu.plan.l2 import L2Mode, L2Policy, obstacle
from gpu.plan.limits import Limits
from gpu.plan.program import Check, ModelPlan, Program
from gpu.plan.store import L2_TRIALS, REPLAYS, PlanStore
from gpu.plan.weights import TooLargeError
from gpu.progress import Progress, silent
from gpu.runtime.accuracy import check_model, must_widen, verdict
from gpu.runtime.arenas import SharedArenas, recorded, shared_arenas, uploaded
from gpu.runtime.compiler import toolchain
from gpu.runtime.device import Device
from gpu.runtime.finite import kernels_of
from gpu.runtime.loaded import LoadedModel
from gpu.runtime.pinning import pinning
from gpu.runtime.planning import ModelRequest, PlannedModel, plan_model
from gpu.runtime.shapes import ShapeCache
from gpu.runtime.stability import first_unstable_step, is_stable
from gpu.runtime.tuner import Tuner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    planner: Literal["heuristic", "tuned"] = "heuristic"
    workspace_limit: int = 1 << 30
    deny: tuple[str, ...] = ()
    l2_mode: L2Mode = "auto"
    l2_budget: int | None = None
    store: Path | None = None
    frozen: bool = False
    tune_seconds: float = math.inf
    stall_seconds: float = 30
    replays: int = 1000
    check: bool = True

    @property
    def limits(self) -> Limits:
        return Limits(self.workspace_limit, self.deny)


@dataclass(frozen=True)
class Session:
    """Models that share one activation arena and one workspace, and so must run one at a time."""

    models: Mapping[str, LoadedModel]
    caches: Mapping[str, ShapeCache]
    plans: Mapping[str, ModelPlan]


def open_store(device: Device, options: Options) -> PlanStore | None:
    if options.store is None:
        return None
    gpu = f"{device.description}, {device.chip.multiprocessors} multiprocessors"
    return PlanStore(options.store, gpu, toolchain() | device.library_versions(), options.frozen)


@contextmanager
def open_session(
    device: Device, requests: Sequence[ModelRequest], options: Options, progress: Progress = silent
) -> Iterator[Session]:
    store = open_store(device, options)
    with shared_arenas(device) as shared, ExitStack() as stack:
        loader = _Loader(device, shared, stack, progress)
        wanted = {request.name: request for request in requests}
        planned, models, checks = _settle(loader, wanted, options, store)
        models, policy = _pin(loader, planned, models, options, store)
        programs = [program for model in planned.values() for program in model.programs]
        _check_denials(options.deny, programs)
        plans, caches = {}, {}
        for name, request in wanted.items():
            window = models[name].window()
            cache = ShapeCache(device, request, planned[name], models[name], shared, options.limits, window)
            caches[name] = stack.enter_context(closing(cache))
            plans[name] = ModelPlan(
                device.name,
                request.precision.value,
                policy,
                window,
                tuple(program.description for program in planned[name].programs),
                planned[name].arena.nbytes,
                max(program.activation_bytes for program in programs),
                max(program.workspace_bytes for program in programs),
                options.planner,
                planned[name].failed_kernels,
                tuple(checks[name]),
            )
        yield Session(models, caches, plans)


@dataclass(frozen=True)
class _Loader:
    """Closing the `stack` unloads all that it has loaded."""

    device: Device
    shared: SharedArenas
    stack: ExitStack
    progress: Progress

    def load(self, model: PlannedModel) -> LoadedModel:
        weights, loaded = self.stack.enter_context(uploaded(self.device, model.arena)), {}
        self.device.require(set().union(*map(kernels_of, model.programs)), self.progress)
        for program in sorted(model.programs, key=lambda program: -program.activation_bytes):
            self.shared.fit(program)
        for program in model.programs:
            arenas = self.shared.beside(weights)
            loaded[program.shapes] = self.stack.enter_context(recorded(self.device, program, arenas))
            self.progress("Capturing graphs", len(loaded), len(model.programs))
        return LoadedModel(weights, model.arena.nbytes, loaded)


def _settle(
    loader: _Loader, wanted: dict[str, ModelRequest], options: Options, store: PlanStore | None
) -> tuple[dict[str, PlannedModel], dict[str, LoadedModel], dict[str, list[Check]]]:
    """Plans and loads until no model has to change its precision, in `wanted`, and no kernel is unstable."""
    device, progress, tuner = loader.device, loader.progress, None
    if options.planner == "tuned":
        deadline = time.monotonic() + options.tune_seconds
        tuner = Tuner(device, store, options.limits, deadline, options.stall_seconds)
    failed: dict[str, list[Check]] = {name: [] for name in wanted}
    while True:
        planned, models, checks = {}, {}, {}
        for name, request in wanted.items():
            try:
                planned[name] = plan_model(device, request, options.limits, store, tuner, progress)
                models[name] = loader.load(planned[name])
                checks[name] = [check_model(request, models[name])] if options.check else []
            except TooLargeError as error:
                if request.precision.itemsize > 2:
                    raise
                checks[name] = [verdict(request, math.inf, str(error))]
        widened = [name for name in wanted if must_widen(wanted[name], checks[name])]
        for name in widened:
            wanted[name], failed[name] = replace(wanted[name], precision=Precision.TF32), checks[name]
        if not widened and (not tuner or _all_stable(models, tuner, options.replays, progress)):
            return planned, models, {name: failed[name] + checks[name] for name in wanted}
        loader.stack.close()


def _pin(
    loader: _Loader, planned: Mapping[str, PlannedModel], models: dict[str, LoadedModel], options: Options,
    store: PlanStore | None,
) -> tuple[dict[str, LoadedModel], L2Policy]:  # fmt: skip
    """Graphs that went through the trials were seen to stay 6% slower, so the models are then loaded anew."""
    device, stack, progress = loader.device, loader.stack, loader.progress
    mode, budget = options.l2_mode, options.l2_budget
    subject = subjects.of_pinning(
        [(name, p) for name, model in planned.items() for p in model.programs], budget
    )
    measures = mode == "auto" and not obstacle(mode, device.l2)
    stored = (store.find(L2_TRIALS, subject) if store and measures else None) or ()
    policy = stack.enter_context(pinning(device, models, mode, budget, stored, progress))
    if stored or not policy.trials:
        return models, policy
    if store:
        store.save(L2_TRIALS, subject, policy.trials)
    stack.close()
    models = {name: loader.load(model) for name, model in planned.items()}
    return models, stack.enter_context(pinning(device, models, mode, budget, policy.trials, progress))


def _check_denials(patterns: Sequence[str], programs: Sequence[Program]) -> None:
    names = {
        ranked.algorithm for program in programs for step in program.steps for ranked in step.choice.ranking
    }
    for pattern in patterns:
        if not any(map(Limits(deny=(pattern,)).rejection, names)):
            log.info("--deny %s matches no candidate of the steps that were planned.", pattern)


def _all_stable(models: Mapping[str, LoadedModel], tuner: Tuner, replays: int, progress: Progress) -> bool:
    """If a program's bits change between replays, its first unstable kernel is quarantined."""
    programs, store = (
        [program for model in models.values() for program in model.programs.values()],
        tuner.store,
    )
    for done, loaded in enumerate(programs):
        subject = subjects.of_program(loaded.program)
        if store and (store.find(REPLAYS, subject) or 0) >= replays:
            continue
        progress(f"Replaying each program {replays:,} times", done, len(programs))
        if not is_stable(loaded, replays):
            step = first_unstable_step(loaded, replays)
            if step is None or not isinstance(step.problem, ConvProblem) or step.problem not in tuner.records:
                raise DeviceError(
                    f"the program for {loaded.program.shape} gives different bits from run to run"
                )
            tuner.quarantine(
                step.problem, step.choice, "unstable", f"its bits changed within {replays:,} replays"
            )
            return False
        if store:
            store.save(REPLAYS, subject, replays)
    return True
