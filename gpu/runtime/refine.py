"""Choosing among a layer's fastest kernels by timing the whole network with each.

Alone, a kernel follows itself. In a network it follows another, and what that leaves in the caches and
on the multiprocessors changes a small layer's time by more than its candidates differ.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from gpu.kernels.implicit_gemm import EARLY
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan import subjects, tuned
from gpu.plan.l2 import L2Facts, L2Window, Scheme, Share
from gpu.plan.planner import build_program
from gpu.plan.program import Choice, Program
from gpu.plan.selection import Selection
from gpu.plan.store import WINNERS
from gpu.plan.weight_arena import WeightArena
from gpu.progress import silent
from gpu.runtime.arenas import Arenas, recorded
from gpu.runtime.device import Device
from gpu.runtime.l2_trials import Stopwatch
from gpu.runtime.loaded import LoadedProgram
from gpu.runtime.tuner import Tuner

_CONTENDERS = 4
_WITHIN = 1.25
_LEAST_GAIN = 0.001
_TIMED_US = 4000
_FEWEST_REPEATS = 3


def contenders(choices: Sequence[Choice]) -> list[Choice]:
    """Of a problem's usable kernels, fastest first, those that could win in place.

    A time alone says nothing of whether starting the next kernel early pays, so both forms take part.
    """
    close = [choice for choice in choices if (choice.time_us or 0) <= _WITHIN * (choices[0].time_us or 0)]
    kernels = list(dict.fromkeys(choice.algorithm.removesuffix(EARLY) for choice in close))[:_CONTENDERS]
    return [choice for choice in choices if choice.algorithm.removesuffix(EARLY) in kernels]


@dataclass(frozen=True)
class Contest:
    """One shape's program, with its weights on the device. Nothing is begun after the deadline."""

    device: Device
    arena: WeightArena
    weights: int
    deadline: float

    def refine(
        self, selection: Selection, rivals: Mapping[Problem, Sequence[Choice]], pinned: L2Facts | None
    ) -> Selection:
        """With the weights `pinned`, only cuDNN's layers are contested, since it ignores their window."""
        every = [*selection.choices.values(), *(choice for choices in rivals.values() for choice in choices)]
        self.device.require({choice.launch.kernel for choice in every if choice.launch}, silent)
        with ExitStack() as stack:
            sizes = self._program(selection).activation_bytes, max(choice.workspace_bytes for choice in every)
            activations, workspace = (stack.enter_context(self.device.memory(max(4, n))) for n in sizes)
            arenas = Arenas(self.weights, activations, workspace)
            with recorded(self.device, self._program(selection), arenas) as first:
                first.write_random_inputs()
                once_us = self.device.time(first.recording.replay, 1)[0]
            repeats = max(_FEWEST_REPEATS, round(_TIMED_US / once_us))
            clock, changes = partial(self._warm_us, repeats), _changes(rivals)
            if pinned:
                watch = stack.enter_context(closing(Stopwatch(self.device, pinned, workspace)))
                clock, changes = partial(self._pinned_us, watch, repeats), _to_own_kernels(selection, rivals)
            for change in changes:
                challenge = replace(selection, choices={**selection.choices, **change})
                in_time = time.monotonic() < self.deadline
                if in_time and challenge != selection and self._wins(challenge, selection, arenas, clock):
                    selection = challenge
        return selection

    def _program(self, selection: Selection) -> Program:
        return build_program(selection, self.arena, keep_inputs=True)

    def _wins(
        self, challenge: Selection, holder: Selection, arenas: Arenas, clock: Callable[[LoadedProgram], float]
    ) -> bool:
        """Twice, timed turn about."""
        with (
            recorded(self.device, self._program(holder), arenas) as old,
            recorded(self.device, self._program(challenge), arenas) as new,
        ):
            turns = ((clock(old), clock(new)) for _ in range(2))
            return all(new_us < (1 - _LEAST_GAIN) * old_us for old_us, new_us in turns)

    def _warm_us(self, repeats: int, loaded: LoadedProgram) -> float:
        return median(self.device.time(loaded.recording.replay, repeats))

    def _pinned_us(self, watch: Stopwatch, repeats: int, loaded: LoadedProgram) -> float:
        """With a warm cache and a swept one, added."""
        scheme = Scheme("weights", self.arena.nbytes, (Share("", L2Window(self.arena.nbytes, 1.0)),))
        with watch.under(scheme, {"": self.weights}, {"": loaded}):
            return sum(watch.warm_and_swept_us(loaded.recording.replay, lambda: None, repeats))


def gains_from_pinning(selection: Selection, arena: WeightArena, facts: L2Facts) -> bool:
    """Whether it has layers of cuDNN's, and its weights could be pinned without crowding its activations."""
    if arena.nbytes > facts.max_set_aside_bytes or all(
        c.provider != "cudnn" for c in selection.choices.values()
    ):
        return False
    return arena.nbytes + build_program(selection, arena).activation_bytes <= facts.cache_bytes


def refined(
    tuner: Tuner, chosen: Selection, contest: Callable[[], Contest], pinned: L2Facts | None = None
) -> Selection:
    """The store keeps each program's winners in place. One that is ruled out later yields to the fastest."""
    store = tuner.store
    usable: dict[Problem, list[Choice]] = {
        p: tuner.usable(p) for p in chosen.choices if isinstance(p, ConvProblem)
    }
    steps = subjects.of_steps([task.problem for task in chosen.tasks]) | ({"pinned": True} if pinned else {})
    # Winners of a contest that some kernels were kept out of must not stand for the open one.
    rankings = (ranked for choice in chosen.choices.values() for ranked in choice.ranking)
    barred = sorted({ranked.algorithm for ranked in rankings if ranked.rejected in tuned.RULED_OUT})
    subject = steps | ({"without": barred} if barred else {})
    winners = store and (store.peek(WINNERS, steps) or store.find(WINNERS, subject))
    if isinstance(winners, tuple):
        named = dict(zip(usable, winners, strict=False))
        kept = {p: c for p, choices in usable.items() for c in choices if c.algorithm == named.get(p)}
        return replace(chosen, choices={**chosen.choices, **kept})
    best = contest().refine(
        chosen, {problem: contenders(choices) for problem, choices in usable.items()}, pinned
    )
    if store and time.monotonic() < tuner.deadline:
        store.save(WINNERS, subject, tuple(best.choices[problem].algorithm for problem in usable))
    return best


def _to_own_kernels(
    selection: Selection, rivals: Mapping[Problem, Sequence[Choice]]
) -> Iterator[dict[Problem, Choice]]:
    for problem, choices in rivals.items():
        if selection.choices[problem].provider == "cudnn":
            yield from ({problem: choice} for choice in choices if choice.launch)


def _changes(rivals: Mapping[Problem, Sequence[Choice]]) -> Iterator[dict[Problem, Choice]]:
    """An early start pays or costs according to the neighbours, which one change at a time cannot find.
    So all layers together are tried without it first; then each rival alone, the early ones last."""
    late = {
        problem: [c for c in choices if not c.algorithm.endswith(EARLY)]
        for problem, choices in rivals.items()
    }
    yield {problem: choices[0] for problem, choices in late.items() if choices}
    for among in (late, rivals):
        for problem, choices in among.items():
            yield from ({problem: choice} for choice in choices)
