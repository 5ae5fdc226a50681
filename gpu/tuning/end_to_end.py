"""End-to-end tuning: choosing among a layer's fastest kernels by timing the whole network with each.

Alone, a kernel follows itself. In a network it follows another, and what that leaves in the caches and
on the multiprocessors changes a small layer's time by more than its candidates differ.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from gpu.device.interface import Device
from gpu.graph.ir import InputShapes
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.budget import MemoryRequirement
from gpu.plan.kernel_selection.selector import KernelSelector, usable
from gpu.plan.l2.policy import L2Facts, L2Scheme, L2Share, L2Window
from gpu.plan.planner import PlannedModel, plan_model
from gpu.plan.program import Program
from gpu.progress import silent
from gpu.providers.implicit_gemm import EARLY
from gpu.providers.interface import Candidate, Target
from gpu.runtime.context import ExecutionContext, open_context
from gpu.runtime.loaded_program import LoadedProgram, load_program
from gpu.tuning.l2_trials import L2Timer

_MAX_CONTENDERS = 4
_MAX_SLOWDOWN = 1.25
_MIN_GAIN = 0.001
_TIMED_US = 4000
_MIN_REPEATS = 3

# The algorithm of each convolution problem in a program.
Winners = Mapping[Problem, str]


@dataclass(frozen=True)
class EndToEndTuner:
    """Times variants of a planned model's programs, in an execution context of its own.

    `weights` is the address of the plan's arena. No variant is begun after the deadline.
    """

    device: Device
    planned: PlannedModel
    target: Target
    weights: int
    deadline: float

    def tune(self, shapes: InputShapes, selector: KernelSelector, pinned: L2Facts | None) -> Winners:
        """Improves on the selector's choices, one change at a time. With the weights `pinned`, only cuDNN's
        layers are changed, since it ignores their window."""
        program = self._plan(shapes, selector)
        winners = winners_of(program)
        contenders = {problem: _contenders(usable(selector.rank(problem))) for problem in winners}
        every = [*(step.choice for step in program.steps), *itertools.chain(*contenders.values())]
        self.device.require({candidate.launch.kernel for candidate in every if candidate.launch}, silent)
        with ExitStack() as stack:
            context = stack.enter_context(open_context(self.device))
            context = stack.enter_context(
                context.reserve(MemoryRequirement(0, program.activation_bytes, program.workspace_bytes))
            )
            with load_program(context, program, self.weights) as first:
                first.write_random_inputs()
                repeats = max(_MIN_REPEATS, round(_TIMED_US / context.stream.time(first.graph.replay, 1)[0]))
            clock, changes = partial(_warm_us, repeats), _changes(contenders)
            if pinned:
                timer = stack.enter_context(closing(L2Timer(context, pinned)))
                clock, changes = (
                    partial(self._pinned_us, timer, repeats),
                    _away_from_cudnn(program, contenders),
                )
            for change in changes:
                if time.monotonic() < self.deadline and (changed := winners | change) != winners:
                    variant = self._plan(shapes, replace(selector, winners=changed))
                    if self._is_faster(context, variant, program, clock):
                        program, winners = variant, changed
        return winners

    def _plan(self, shapes: InputShapes, selector: KernelSelector) -> Program:
        request, arena = self.planned.request, self.planned.arena
        return plan_model(request, self.target, {shapes: selector}, arena, keep_inputs=True).programs[0]

    def _is_faster(
        self,
        context: ExecutionContext,
        variant: Program,
        best: Program,
        clock: Callable[[LoadedProgram], float],
    ) -> bool:
        """Whether a variant beats the best so far in each of two alternating timings."""
        required = MemoryRequirement(
            0,
            max(best.activation_bytes, variant.activation_bytes),
            max(best.workspace_bytes, variant.workspace_bytes),
        )
        with (
            context.reserve(required) as bound,
            load_program(bound, best, self.weights) as old,
            load_program(bound, variant, self.weights) as new,
        ):
            timings = ((clock(old), clock(new)) for _ in range(2))
            return all(new_us < (1 - _MIN_GAIN) * old_us for old_us, new_us in timings)

    def _pinned_us(self, timer: L2Timer, repeats: int, loaded: LoadedProgram) -> float:
        """A program's time with all its weights pinned: with a warm cache and a swept one, added."""
        nbytes = self.planned.arena.nbytes
        scheme = L2Scheme("weights", nbytes, (L2Share("", L2Window(nbytes, 1.0)),))
        with timer.under(scheme, {"": self.weights}, {"": loaded}):
            return sum(timer.warm_and_swept_us(loaded.graph.replay, lambda: None, repeats))


def winners_of(program: Program) -> dict[Problem, str]:
    return {
        step.problem: step.choice.algorithm for step in program.steps if isinstance(step.problem, ConvProblem)
    }


def _warm_us(repeats: int, loaded: LoadedProgram) -> float:
    return median(loaded.context.stream.time(loaded.graph.replay, repeats))


def _contenders(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those of a problem's usable kernels, fastest first, that could win inside a network.

    A time alone says nothing of whether starting the next kernel early pays, so both forms take part.
    """
    close = [
        each for each in candidates if (each.time_us or 0) <= _MAX_SLOWDOWN * (candidates[0].time_us or 0)
    ]
    kernels = list(dict.fromkeys(each.algorithm.removesuffix(EARLY) for each in close))[:_MAX_CONTENDERS]
    return [each for each in candidates if each.algorithm.removesuffix(EARLY) in kernels]


def _away_from_cudnn(
    program: Program, contenders: Mapping[Problem, Sequence[Candidate]]
) -> Iterator[dict[Problem, str]]:
    """Each change of a layer from cuDNN to one of convserve's own kernels."""
    for problem in dict.fromkeys(step.problem for step in program.steps if step.choice.provider == "cudnn"):
        yield from ({problem: candidate.algorithm} for candidate in contenders[problem] if candidate.launch)


def _changes(contenders: Mapping[Problem, Sequence[Candidate]]) -> Iterator[dict[Problem, str]]:
    """The changes to try: all layers without an early start, then each contender alone, the early ones last.

    An early start pays or costs according to the neighbours, which one change at a time cannot find.
    """
    every = {problem: [each.algorithm for each in among] for problem, among in contenders.items()}
    late = {problem: [name for name in names if not name.endswith(EARLY)] for problem, names in every.items()}
    yield {problem: names[0] for problem, names in late.items() if names}
    for among in (late, every):
        for problem, names in among.items():
            yield from ({problem: name} for name in names)
