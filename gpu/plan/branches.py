"""Independent branches side by side: which steps of a CUDA graph wait for which.

Steps are dealt to a few branches, each with its own part of the workspace and its own split-K counters.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpu.graph.tensors import Buffer
from gpu.kernels.launch import MAX_BRANCHES
from gpu.kernels.problems import ConvProblem, HostProblem
from gpu.plan.tasks import Task

# A step waits for all that are this far before it, since what runs side by side cannot share memory.
_WINDOW = 12
# A longer step fills the GPU, and runs alone.
_MAX_SHARED_US = 40
# A program that would keep more of its length than this stays one sequence.
_MAX_CRITICAL_SHARE = 0.85


class StepOrder(NamedTuple):
    """A step's branch, the steps that it waits for, and the last step that may start before it has ended."""

    branch: int
    after: tuple[int, ...]
    overlaps_until: int


def in_sequence(count: int) -> list[StepOrder]:
    return [StepOrder(0, (index - 1,) if index else (), index) for index in range(count)]


def order_steps(tasks: Sequence[Task]) -> list[StepOrder]:
    """The order of a program's steps: side by side where that shortens it enough."""
    if any(isinstance(task.problem, HostProblem) for task in tasks):
        return in_sequence(len(tasks))
    times = [_estimated_us(task) for task in tasks]
    writers: dict[Buffer, set[int]] = defaultdict(set)
    tails: dict[int, int] = {}  # the latest step of each branch
    ancestors: list[int] = []  # bit sets
    ends: list[float] = []
    found: list[tuple[int, tuple[int, ...]]] = []
    alone: set[int] = set()
    for index, task in enumerate(tasks):
        needed = {i for role, x in task.tensors.items() if not _is_written(role) for i in writers[x.buffer]}
        needed |= alone | set(range(max(0, index - 2 * _WINDOW), index - _WINDOW + 1))
        if times[index] > _MAX_SHARED_US:
            needed, alone = needed | set(tails.values()), {index}
        before = _closure(needed, ancestors)
        free = [branch for branch, tail in tails.items() if before >> tail & 1]
        if free:
            branch = max(free, key=tails.__getitem__)
        elif len(tails) < MAX_BRANCHES:
            branch = len(tails)
        else:
            branch = min(tails, key=lambda branch: ends[tails[branch]])
            needed.add(tails[branch])
        after = tuple(sorted(i for i in needed if not any(ancestors[other] >> i & 1 for other in needed)))
        tails[branch] = index
        found.append((branch, after))
        ancestors.append(_closure(needed, ancestors))
        ends.append(times[index] + max((ends[i] for i in after), default=0))
        for role, x in task.tensors.items():
            writers[x.buffer].update([index] if _is_written(role) else [])
    if max(ends, default=0) > _MAX_CRITICAL_SHARE * sum(times):
        return in_sequence(len(tasks))

    def overlaps_until(index: int) -> int:
        return max(i for i in range(index, min(index + _WINDOW, len(tasks))) if not ancestors[i] >> index & 1)

    return [StepOrder(branch, after, overlaps_until(index)) for index, (branch, after) in enumerate(found)]


def _closure(steps: set[int], ancestors: Sequence[int]) -> int:
    bits = 0
    for step in steps:
        bits |= ancestors[step] | 1 << step
    return bits


def _is_written(role: str) -> bool:
    return role.startswith("y") or role.endswith("_y")


def _estimated_us(task: Task) -> float:
    problem = task.problem
    operations = problem.operations * problem.math.itemsize / 2 if isinstance(problem, ConvProblem) else 0
    return 3 + max(operations / 500e6, sum(x.nbytes for x in problem.operands().values()) / 3e6)
