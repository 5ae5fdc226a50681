"""From a network and its kernels to programs, with a place for each buffer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpu.errors import ModelError
from gpu.graph.ir import Graph, Port
from gpu.graph.network import Network
from gpu.kernels.launch import MOST_COUNTERS
from gpu.kernels.precision import Precision
from gpu.kernels.problems import Operand, Problem
from gpu.plan.memory import Lifetime, align, lay_out
from gpu.plan.program import Choice, Place, PlacedPort, Program, Step
from gpu.plan.tasks import Task, Weight, lower

# The kernels index with 32 bits, and a tile may reach a little past the end of its tensor.
_MOST_ELEMENTS = 2**31 - 2**24
# More would push the activations out of the L2.
_MOST_PREFETCHED_BYTES = 8 << 20
# Split-K counters are zero between steps, so all steps share them. They lie with the weights, since any
# step may overwrite the workspace.
_COUNTERS = Weight("counters", partial(np.zeros, MOST_COUNTERS, np.int32))


@dataclass(frozen=True)
class Selection:
    """One batch size's steps, and the kernel for each of their problems."""

    tasks: Sequence[Task]
    choices: Mapping[Problem, Choice]


@dataclass(frozen=True)
class WeightArena:
    weights: tuple[Weight, ...]
    places: Mapping[str, Place]
    nbytes: int


def fits_indices(problem: Problem) -> bool:
    return all(operand.size <= _MOST_ELEMENTS for operand in problem.operands().values())


def lower_network(network: Network, precision: Precision) -> dict[int, list[Task]]:
    tasks = {
        batch: [lower(node, precision) for node in graph.nodes] for batch, graph in network.graphs.items()
    }
    for batch, steps in tasks.items():
        for task in steps:
            if not fits_indices(task.problem):
                raise ModelError(f"{task.name!r} is too large at batch {batch}; lower --max-batch-size")
    return tasks


def lay_out_weights(selections: Sequence[Selection]) -> WeightArena:
    """Every bucket reads one copy of the weights, laid out in the order of their use."""
    sizes = {_COUNTERS.key: (_COUNTERS, 4 * MOST_COUNTERS)}
    for task in (task for selection in selections for task in selection.tasks):
        operands = task.problem.operands()
        sizes |= {weight.key: (weight, operands[role].nbytes) for role, weight in task.weights.items()}
    places, end = {}, 0
    for key, (_, nbytes) in sizes.items():
        places[key] = Place("weights", end, nbytes)
        end += align(nbytes)
    return WeightArena(tuple(weight for weight, _ in sizes.values()), places, end)


def build_program(batch: int, graph: Graph, selection: Selection, arena: WeightArena) -> Program:
    lifetimes = _lifetimes(graph, selection.tasks)
    offsets, activation_bytes = lay_out(lifetimes)
    places = {key: Place("activations", offsets[key], life.nbytes) for key, life in lifetimes.items()}

    def step(task: Task) -> Step:
        buffers = {role: places[tensor.id] for role, tensor in task.tensors.items()}
        buffers |= {role: arena.places[weight.key] for role, weight in task.weights.items()}
        choice = selection.choices[task.problem]
        if choice.launch and choice.launch.counters:
            buffers["arrivals"] = arena.places[_COUNTERS.key]
        return Step(task.name, task.op_type, task.problem, choice, buffers, task.nodes, task.convolutions)

    def placed(ports: Sequence[Port]) -> dict[str, PlacedPort]:
        return {port.name: PlacedPort(port.dims, port.dtype, places[port.tensor.id]) for port in ports}

    steps = _with_prefetching([step(task) for task in selection.tasks])
    return Program(batch, placed(graph.inputs), steps, placed(graph.outputs), activation_bytes)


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
            start = min((place.offset for place in ahead), default=0)
            end = max((place.offset + align(place.nbytes) for place in ahead), default=0)
            place = Place("weights", start, min(end - start, _MOST_PREFETCHED_BYTES))
            choice = replace(step.choice, launch=launch.prefetching(place.nbytes))
            step, ahead = replace(step, choice=choice, buffers={**step.buffers, "ahead": place}), []
        ahead += own
        result.append(step)
    return tuple(reversed(result))


def _lifetimes(graph: Graph, tasks: Sequence[Task]) -> dict[int, Lifetime]:
    """Inputs live to the end, like outputs, so that a replay can be repeated and timed."""
    lifetimes = {
        port.tensor.id: Lifetime(Operand(port.dims, port.dtype).nbytes, 0, len(tasks))
        for port in graph.inputs
    }
    kept = {port.tensor.id for port in graph.inputs + graph.outputs}
    for index, task in enumerate(tasks):
        operands = task.problem.operands()
        for role, tensor in task.tensors.items():
            first = lifetimes[tensor.id].first_step if tensor.id in lifetimes else index
            lifetimes[tensor.id] = Lifetime(
                operands[role].nbytes, first, len(tasks) if tensor.id in kept else index
            )
    return lifetimes
