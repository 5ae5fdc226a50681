"""Choosing among a layer's fastest kernels by timing the whole network with each.

Alone, a kernel follows itself. In a network it follows another, and what that leaves in the caches and
on the multiprocessors changes a small layer's time by more than its candidates differ.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from gpu.kernels.implicit_gemm import EARLY
from gpu.kernels.problems import Problem
from gpu.plan.planner import Selection, WeightArena, build_program
from gpu.plan.program import Choice, Program
from gpu.progress import silent
from gpu.runtime.arenas import Arenas, recorded
from gpu.runtime.device import Device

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

    def refine(self, selection: Selection, rivals: Mapping[Problem, Sequence[Choice]]) -> Selection:
        every = [*selection.choices.values(), *(choice for choices in rivals.values() for choice in choices)]
        self.device.require({choice.launch.kernel for choice in every if choice.launch}, silent)
        with (
            self.device.memory(self._program(selection).activation_bytes) as activations,
            self.device.memory(max(choice.workspace_bytes for choice in every)) as workspace,
        ):
            arenas = Arenas(self.weights, activations, workspace)
            with recorded(self.device, self._program(selection), arenas) as first:
                first.write_random_inputs()
                repeats = max(
                    _FEWEST_REPEATS, round(_TIMED_US / self.device.time(first.recording.replay, 1)[0])
                )
            for change in _changes(rivals):
                challenge = replace(selection, choices={**selection.choices, **change})
                in_time = time.monotonic() < self.deadline
                if in_time and challenge != selection and self._wins(challenge, selection, arenas, repeats):
                    selection = challenge
        return selection

    def _program(self, selection: Selection) -> Program:
        return build_program(selection, self.arena)

    def _wins(self, challenge: Selection, holder: Selection, arenas: Arenas, repeats: int) -> bool:
        """Twice, timed turn about."""
        with (
            recorded(self.device, self._program(holder), arenas) as old,
            recorded(self.device, self._program(challenge), arenas) as new,
        ):
            turns = (
                [median(self.device.time(p.recording.replay, repeats)) for p in (old, new)] for _ in range(2)
            )
            return all(new_us < (1 - _LEAST_GAIN) * old_us for old_us, new_us in turns)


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
