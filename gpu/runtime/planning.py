"""Planning a model on a device, by rule or by measurement."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial

from gpu.errors import InputError, ModelError
from gpu.graph.ir import format_shapes
from gpu.graph.network import Network
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem
from gpu.plan import fusion, heuristic, selection, subjects, tuned
from gpu.plan.budget import Concessions, Need
from gpu.plan.l2 import obstacle
from gpu.plan.l2_schemes import Tenant
from gpu.plan.limits import Limits
from gpu.plan.planner import build_program
from gpu.plan.program import Choice, Program, staging_bytes
from gpu.plan.selection import Selection
from gpu.plan.store import KERNELS, PlanStore
from gpu.plan.tasks import Lowered, lower
from gpu.plan.weight_arena import WeightArena, lay_out_weights
from gpu.plan.weights import ConvWeights
from gpu.progress import Progress, silent
from gpu.runtime.arenas import uploaded
from gpu.runtime.device import Device
from gpu.runtime.options import Options
from gpu.runtime.refine import Contest, gains_from_pinning, refined
from gpu.runtime.tuner import Tuner


@dataclass(frozen=True)
class ModelRequest:
    """With no `tolerance`, the precision's own applies. `max_shapes` bounds those that come after load."""

    name: str
    network: Network
    precision: Precision
    tolerance: float | None = None
    max_shapes: int = 64
    l2_priority: int = 0


@dataclass(frozen=True)
class PlannedModel:
    """`request` and `limits` are what the memory limit has left of those that were asked for."""

    request: ModelRequest
    limits: Limits
    programs: tuple[Program, ...]
    weights: ConvWeights
    arena: WeightArena
    failed_kernels: Mapping[str, int]
    concessions: Concessions = field(default_factory=Concessions)

    @property
    def need(self) -> Need:
        return need_of(self.programs, self.arena)

    @property
    def tenant(self) -> Tenant:
        sizes = tuple(program.activation_bytes for program in self.programs)
        return Tenant(self.request.name, self.arena.runs, sizes, self.request.l2_priority)

    def keeping(self, request: ModelRequest) -> "PlannedModel":
        """The part for a request with fewer buckets."""
        kept = tuple(program for program in self.programs if program.shapes in request.network.graphs)
        return replace(self, request=request, programs=kept)


def need_of(programs: Sequence[Program], arena: WeightArena) -> Need:
    steps = [step for program in programs for step in program.steps]
    return Need(
        arena.nbytes,
        max(program.activation_bytes for program in programs),
        max(program.workspace_bytes for program in programs),
        len(steps),
        any(step.choice.provider == "cudnn" for step in steps),
        max(staging_bytes(program.inputs) for program in programs),
        max(staging_bytes(program.outputs) for program in programs),
    )


@dataclass(frozen=True)
class Planner:
    """With no `tuner`, it goes by the heuristic's rules."""

    device: Device
    options: Options = field(default_factory=Options)
    store: PlanStore | None = None
    tuner: Tuner | None = None
    progress: Progress = silent

    def plan(self, request: ModelRequest, limits: Limits) -> PlannedModel:
        device, store, weights = self.device, self.store, ConvWeights(request.precision)
        graphs = _lower_all(request, weights)
        tuner = self.tuner and replace(self.tuner, limits=limits)
        needs = [_convolutions(lowered) if tuner else [] for lowered in graphs]
        problems = dict.fromkeys(problem for need in needs for problem in need)
        if tuner:
            tuner.measure([problem for problem in problems if problem not in tuner.records], self.progress)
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
                selections.append(
                    selection.by_rule(lowered, device.chip, limits, choose, heuristic.worth_fusing)
                )
            self.progress("Planning", len(selections), len(graphs))
        if tuner:
            self._refine(tuner, selections, measured)
        arena = lay_out_weights(selections)
        programs = (
            build_program(chosen, arena, keep_inputs=self.options.keep_inputs) for chosen in selections
        )
        rejections = (ranked.rejected for problem in problems for ranked in records.get(problem, ()))
        failures = Counter(reason for reason in rejections if reason and reason in tuned.FAILURES)
        return PlannedModel(request, limits, tuple(programs), weights, arena, failures)

    def _refine(self, tuner: Tuner, selections: list[Selection], measured: Sequence[int]) -> None:
        arena, facts = lay_out_weights(selections), self.device.l2
        pins = facts and not obstacle(self.options.l2_mode, facts)
        with ExitStack() as stack:
            address = cache(lambda: stack.enter_context(uploaded(self.device, arena)))

            def contest(done: int) -> Contest:
                self.progress("Timing kernels in place", done, len(measured))
                return Contest(self.device, arena, address(), tuner.deadline)

            for done, index in enumerate(measured):
                selections[index] = refined(tuner, selections[index], partial(contest, done))
                if facts and pins and gains_from_pinning(selections[index], arena, facts):
                    selections[index] = refined(tuner, selections[index], partial(contest, done), facts)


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
