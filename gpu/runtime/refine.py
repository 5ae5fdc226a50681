"""Choosing among a layer's fastest kernels by timing the whole network with each.

Alone, a kernel follows itself. In a network it follows another, and what that leaves in the caches and
on the multiprocessors changes a small layer's time by more than its candidates differ.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from gpu.graph.ir import Graph
from gpu.kernels.implicit_gemm import EARLY
from gpu.kernels.problems import Problem
from gpu.plan.planner import Selection, WeightArena, build_program
from gpu.plan.program import Choice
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


def refine(
    device: Device, batch: int, graph: Graph, selection: Selection,
    rivals: Mapping[Problem, Sequence[Choice]], arena: WeightArena, weights: int, deadline: float,
) -> Selection:  # fmt: skip
    """One problem at a time. A rival wins only if it beats the holder twice, timed turn about."""
    activation_bytes = build_program(batch, graph, selection, arena).activation_bytes
    needs = [
        choice.workspace_bytes
        for choices in (selection.choices.values(), *rivals.values())
        for choice in choices
    ]
    with device.memory(activation_bytes) as activations, device.memory(max(needs)) as workspace:
        arenas = Arenas(weights, activations, workspace)
        with recorded(device, build_program(batch, graph, selection, arena), arenas) as first:
            first.write_random_inputs()
            repeats = max(_FEWEST_REPEATS, round(_TIMED_US / device.time(first.recording.replay, 1)[0]))
        for problem, choices in rivals.items():
            for rival in choices:
                if rival == selection.choices[problem] or time.monotonic() > deadline:
                    continue
                challenge = replace(selection, choices={**selection.choices, problem: rival})
                with (
                    recorded(device, build_program(batch, graph, selection, arena), arenas) as holder,
                    recorded(device, build_program(batch, graph, challenge, arena), arenas) as challenger,
                ):
                    timings = (
                        [median(device.time(p.recording.replay, repeats)) for p in (holder, challenger)]
                        for _ in range(2)
                    )
                    if all(new < (1 - _LEAST_GAIN) * old for old, new in timings):
                        selection = challenge
    return selection
