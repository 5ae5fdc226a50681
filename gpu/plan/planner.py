"""From a graph's tasks and their kernels to a program, with a place for each buffer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu.graph.tensors import Buffer, Tensor
from gpu.kernels.precision import DTYPES
from gpu.kernels.problems import HostProblem
from gpu.plan.memory import ALIGNMENT_BYTES, Lifetime, align, lay_out
from gpu.plan.program import Place, PlacedPort, Program, Step
from gpu.plan.selection import Selection
from gpu.plan.tasks import Task
from gpu.plan.weight_arena import COUNTERS, WeightArena

# More would push the activations out of the L2.
_MOST_PREFETCHED_BYTES = 8 << 20


def build_program(selection: Selection, *arenas: WeightArena, keep_inputs: bool = False) -> Program:
    """To `keep_inputs` takes more memory, and lets a replay be repeated for timing with nothing between."""
    graph, dtypes = selection.lowered.graph, selection.lowered.dtypes
    lifetimes = _lifetimes(selection, keep_inputs)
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
            buffers["arrivals"] = stored[COUNTERS.key]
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
    layout = tuple((offsets[buffer], life) for buffer, life in lifetimes.items())
    return Program(
        placed(graph.inputs),
        steps,
        placed(graph.outputs),
        activation_bytes,
        layout,
        graph if hosted else None,
    )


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


def _lifetimes(selection: Selection, keep_inputs: bool) -> dict[Buffer, Lifetime]:
    graph, dtypes, end = selection.lowered.graph, selection.lowered.dtypes, len(selection.tasks)
    first = {x.buffer: 0 for x in graph.inputs.values() if not x.buffer.host}
    last = dict(first)
    for index, task in enumerate(selection.tasks):
        for x in task.tensors.values():
            if x.buffer.values is None:
                first.setdefault(x.buffer, index)
                last[x.buffer] = index
    last |= {
        x.buffer: end for x in (*graph.outputs.values(), *(graph.inputs.values() if keep_inputs else ()))
    }
    return {b: Lifetime(b.size * DTYPES[dtypes[b]].itemsize, start, last[b]) for b, start in first.items()}
