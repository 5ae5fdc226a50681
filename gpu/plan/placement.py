"""Placement: the last stage of planning, which gives every operand of a shape's steps its offset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from gpu.graph.tensors import Buffer, Tensor
from gpu.kernels.launch import MAX_BRANCHES, MAX_COUNTERS
from gpu.kernels.precision import DTYPES
from gpu.kernels.problems import HostProblem
from gpu.plan.branches import StepOrder, in_sequence, order_steps
from gpu.plan.kernel_selection.selector import Selection
from gpu.plan.memory import ALIGNMENT_BYTES, Lifetime, align, lay_out
from gpu.plan.program import Binding, Placement, Program, Step
from gpu.plan.tasks import Task
from gpu.plan.types import TypedGraph
from gpu.plan.weight_arena import WeightArena

# More would push the activations out of the L2.
_MAX_PREFETCHED_BYTES = 8 << 20


def place_program(
    typed: TypedGraph,
    selection: Selection,
    arenas: Sequence[WeightArena],
    keep_inputs: bool,
    max_workspace_bytes: int,
) -> Program:
    """Lays out the activations, and points each step at its operands."""
    graph, dtypes = typed.graph, typed.dtypes
    orders = order_steps(selection.tasks)
    if (starts := _workspace_starts(selection, orders))[-1] > max_workspace_bytes:
        orders, starts = in_sequence(len(orders)), [0]
    lifetimes = _lifetimes(typed, selection.tasks, orders, keep_inputs)
    offsets, activation_bytes = lay_out(lifetimes)
    stored = {key: place for arena in arenas for key, place in arena.places.items()}

    def place(x: Tensor, whole: Placement | None = None) -> Placement:
        arena, start, nbytes = whole or ("activations", offsets[x.buffer], lifetimes[x.buffer].nbytes)
        skipped = x.offset * DTYPES[dtypes[x.buffer]].itemsize
        return Placement(arena, start + skipped, nbytes - skipped)

    def step(task: Task, order: StepOrder) -> Step:
        buffers = {role: stored[weight.key] for role, weight in task.weights.items()}
        buffers |= {role: place(x, buffers.get(role)) for role, x in task.tensors.items()}
        choice = selection.choices[task.problem]
        if choice.launch and task.sizes:
            choice = replace(choice, launch=choice.launch.with_sizes(task.sizes))
        if choice.launch and choice.launch.counters:
            buffers["arrivals"] = Placement("counters", order.branch * 4 * MAX_COUNTERS, 4 * MAX_COUNTERS)
        main, ranking = task.main, selection.rankings.get(task.problem, ())
        return Step(
            main.name,
            main.op_type,
            task.problem,
            choice,
            ranking,
            buffers,
            task.nodes,
            task.convolutions,
            order.after,
            starts[order.branch],
        )

    def placed(ports: Mapping[str, Tensor]) -> dict[str, Binding]:
        return {
            name: Binding(x.shape, x.dtype.name, None if x.buffer.host else place(x))
            for name, x in ports.items()
        }

    steps = _with_prefetching(list(map(step, selection.tasks, orders)))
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
        graph.index_inputs,
    )


def _workspace_starts(selection: Selection, orders: Sequence[StepOrder]) -> list[int]:
    """Where each branch's part of the workspace starts, and where the last ends."""
    sizes = [0] * MAX_BRANCHES
    for task, order in zip(selection.tasks, orders, strict=True):
        sizes[order.branch] = max(sizes[order.branch], selection.choices[task.problem].workspace_bytes)
    return list(accumulate(map(align, sizes), initial=0))


def _with_prefetching(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Makes each step that can prefetch load the weights of those after it, up to the next that can.
    Otherwise a small layer spends a third of its time waiting for DRAM."""
    result: list[Step] = []
    ahead: list[Placement] = []
    for step in reversed(steps):
        launch = step.choice.launch
        own = [place for place in step.buffers.values() if place.arena == "weights"]
        if launch and launch.prefetches:
            start = min((place.offset for place in ahead), default=0) // ALIGNMENT_BYTES * ALIGNMENT_BYTES
            end = max((align(place.offset + place.nbytes) for place in ahead), default=0)
            place = Placement("weights", start, min(end - start, _MAX_PREFETCHED_BYTES))
            choice = replace(step.choice, launch=launch.prefetching(place.nbytes))
            step, ahead = replace(step, choice=choice, buffers={**step.buffers, "ahead": place}), []
        ahead += own
        result.append(step)
    return tuple(reversed(result))


def _lifetimes(
    typed: TypedGraph, tasks: Sequence[Task], orders: Sequence[StepOrder], keep_inputs: bool
) -> dict[Buffer, Lifetime]:
    graph, dtypes, end = typed.graph, typed.dtypes, len(tasks)
    first = {x.buffer: 0 for x in graph.inputs.values() if not x.buffer.host}
    last = dict(first)
    for index, task in enumerate(tasks):
        for x in task.tensors.values():
            if x.buffer.values is None:
                first.setdefault(x.buffer, index)
                last[x.buffer] = max(last.get(x.buffer, 0), orders[index].overlaps_until)
    last |= {
        x.buffer: end for x in (*graph.outputs.values(), *(graph.inputs.values() if keep_inputs else ()))
    }
    return {b: Lifetime(b.size * DTYPES[dtypes[b]].itemsize, start, last[b]) for b, start in first.items()}
