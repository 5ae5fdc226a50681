"""From a graph's tasks and their kernels to a program, with a place for each buffer."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpu.graph.tensors import Buffer, Tensor
from gpu.kernels.launch import MOST_COUNTERS
from gpu.kernels.precision import DTYPES
from gpu.kernels.problems import HostProblem, Problem
from gpu.plan.memory import ALIGNMENT_BYTES, Lifetime, align, lay_out
from gpu.plan.program import Arena, Choice, Place, PlacedPort, Program, Step
from gpu.plan.tasks import Lowered, Task
from gpu.plan.weights import Weight

# More would push the activations out of the L2.
_MOST_PREFETCHED_BYTES = 8 << 20
# Arrival counters are zero between steps, so all steps share them. They lie with the weights, since any
# step may overwrite the workspace.
_COUNTERS = Weight("counters", 4 * MOST_COUNTERS, partial(np.zeros, MOST_COUNTERS, np.int32))


@dataclass(frozen=True)
class Selection:
    """One shape's steps, and the kernel for each of their problems."""

    lowered: Lowered
    tasks: Sequence[Task]
    choices: Mapping[Problem, Choice]


@dataclass(frozen=True)
class WeightArena:
    weights: tuple[Weight, ...]
    places: Mapping[Hashable, Place]
    nbytes: int


def lay_out_weights(selections: Sequence[Selection]) -> WeightArena:
    """Every shape reads one copy of the weights, laid out in the order of their use."""
    return _arena("weights", [_COUNTERS, *(weight for chosen in selections for weight in _weights(chosen))])


def lay_out_constants(selection: Selection, shared: WeightArena) -> WeightArena:
    """What a shape that comes later needs beyond the model's weights, such as the tables of a Resize."""
    return _arena("constants", (weight for weight in _weights(selection) if weight.key not in shared.places))


def build_program(selection: Selection, *arenas: WeightArena) -> Program:
    graph, dtypes = selection.lowered.graph, selection.lowered.dtypes
    lifetimes = _lifetimes(selection)
    offsets, activation_bytes = lay_out(lifetimes)
    stored = {key: place for arena in arenas for key, place in arena.places.items()}

    def place(x: Tensor, whole: Place | None = None) -> Place:
        arena, start, nbytes = whole or ("activations", offsets[x.buffer], lifetimes[x.buffer].nbytes)
        skipped = x.offset * DTYPES[dtypes[x.buffer]].itemsize
        return Place(arena, start + skipped, nbytes - skipped)

    def step(task: Task) -> Step:
        buffers = {role: stored[weight.key] for role, weight in task.weights.items()}
        buffers |= {role: place(x, buffers.get(role)) for role, x in task.tensors.items()}
        choice = selection.choices[task.problem]
        if choice.launch and choice.launch.counters:
            buffers["arrivals"] = stored[_COUNTERS.key]
        return Step(
            task.main.name, task.main.op_type, task.problem, choice, buffers, task.nodes, task.convolutions
        )

    def placed(ports: Mapping[str, Tensor]) -> dict[str, PlacedPort]:
        return {
            name: PlacedPort(x.shape, x.dtype.name, None if x.buffer.host else place(x))
            for name, x in ports.items()
        }

    steps = _with_prefetching([step(task) for task in selection.tasks])
    hosted = any(isinstance(step.problem, HostProblem) for step in steps)
    hosted |= any(x.buffer.host for x in graph.outputs.values())
    return Program(
        placed(graph.inputs), steps, placed(graph.outputs), activation_bytes, graph if hosted else None
    )


def _weights(selection: Selection) -> list[Weight]:
    return [weight for task in selection.tasks for weight in task.weights.values()]


def _arena(name: Arena, weights: Iterable[Weight]) -> WeightArena:
    distinct, places, end = {weight.key: weight for weight in weights}, {}, 0
    for key, weight in distinct.items():
        places[key] = Place(name, end, weight.nbytes)
        end += align(weight.nbytes)
    return WeightArena(tuple(distinct.values()), places, end)


def _with_prefetching(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Each step that can asks the L2 for the weights of the steps up to the next that can, and of that one.
    Otherwise a small layer spends a third of its time waiting for DRAM."""
    result: list[Step] = []
    ahead: list[Place] = []
    for step in reversed(steps):
        launch = step.choice.launch
        own = [
            place for role, place in step.buffers.items() if place.arena == "weights" and role != "arrivals"
        ]
        if launch and launch.prefetches:
            start = min((place.offset for place in ahead), default=0) // ALIGNMENT_BYTES * ALIGNMENT_BYTES
            end = max((align(place.offset + place.nbytes) for place in ahead), default=0)
            place = Place("weights", start, min(end - start, _MOST_PREFETCHED_BYTES))
            choice = replace(step.choice, launch=launch.prefetching(place.nbytes))
            step, ahead = replace(step, choice=choice, buffers={**step.buffers, "ahead": place}), []
        ahead += own
        result.append(step)
    return tuple(reversed(result))


def _lifetimes(selection: Selection) -> dict[Buffer, Lifetime]:
    """Inputs live to the end, like outputs, so that a replay can be repeated and timed."""
    graph, dtypes, end = selection.lowered.graph, selection.lowered.dtypes, len(selection.tasks)
    first, last = {x.buffer: 0 for x in graph.inputs.values() if not x.buffer.host}, {}
    for index, task in enumerate(selection.tasks):
        for x in task.tensors.values():
            if x.buffer.values is None:
                first.setdefault(x.buffer, index)
                last[x.buffer] = index
    last |= {x.buffer: end for x in (*graph.inputs.values(), *graph.outputs.values())}
    return {b: Lifetime(b.size * DTYPES[dtypes[b]].itemsize, start, last[b]) for b, start in first.items()}
