"""The weight arena: a model's weights in one allocation, those that are worth most in the L2 first.

A step whose weights are not cached waits for DRAM about once, whatever their size. So a run of weights is
worth the steps that read it, for each of its bytes, and the best bytes to pin are always the arena's first.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu.plan.kernel_selection.selector import Selection
from gpu.plan.l2.policy import WeightRange
from gpu.plan.memory import align
from gpu.plan.program import ArenaName, Placement
from gpu.plan.weights import Weight


@dataclass(frozen=True)
class WeightArena:
    """The weights of one allocation, their places by key, and its ranges in falling order of worth."""

    weights: tuple[Weight, ...]
    places: Mapping[Hashable, Placement]
    nbytes: int
    ranges: tuple[WeightRange, ...]


def lay_out_weights(selections: Sequence[Selection]) -> WeightArena:
    """Lays out one copy of the weights for all shapes. The first, which gains most from pinning, sets
    the order."""
    used = list({weight.key: weight for weight in _weights(selections[0])}.values())
    readers = defaultdict(set)
    for step, task in enumerate(selections[0].tasks):
        for weight in task.weights.values():
            readers[weight.key].add(step)
    runs: list[tuple[Sequence[Weight], float]] = []
    for index, run in enumerate(_unbroken_runs(used, selections)):
        steps = len({step for weight in run for step in readers[weight.key]})
        # No step comes before the first, to prefetch for it.
        runs.append((run, steps / max(1, sum(weight.nbytes for weight in run)) if index else math.inf))
    runs.sort(key=lambda pair: -pair[1])
    others = [weight for chosen in selections[1:] for weight in _weights(chosen)]
    return _arena("weights", [*runs, (others, 0)])


def lay_out_constants(selections: Sequence[Selection], shared: WeightArena) -> WeightArena:
    """Lays out what later shapes need beyond the model's weights, such as the tables of a Resize."""
    own = [
        weight
        for selection in selections
        for weight in _weights(selection)
        if weight.key not in shared.places
    ]
    return _arena("constants", [(own, 0)])


def _unbroken_runs(used: Sequence[Weight], selections: Sequence[Selection]) -> list[Sequence[Weight]]:
    """The weights in order of use, cut wherever that divides no range that some step prefetches."""
    position = {weight.key: index for index, weight in enumerate(used)}
    cuts = set(range(len(used) + 1))
    for group in itertools.chain.from_iterable(map(_prefetched_together, selections)):
        if indices := [position[weight.key] for weight in group if weight.key in position]:
            cuts.difference_update(range(min(indices) + 1, max(indices) + 1))
    return [used[start:end] for start, end in itertools.pairwise(sorted(cuts))]


def _prefetched_together(selection: Selection) -> Iterator[list[Weight]]:
    group: list[Weight] = []
    for task in selection.tasks:
        group += task.weights.values()
        if (launch := selection.choices[task.problem].launch) and launch.prefetches:
            yield group
            group = []
    yield group


def _weights(selection: Selection) -> list[Weight]:
    return [weight for task in selection.tasks for weight in task.weights.values()]


def _arena(name: ArenaName, runs: Iterable[tuple[Sequence[Weight], float]]) -> WeightArena:
    weights: list[Weight] = []
    places: dict[Hashable, Placement] = {}
    sized, end = [], 0
    for run, worth in runs:
        start = end
        for weight in run:
            if weight.key not in places:
                weights.append(weight)
                places[weight.key] = Placement(name, end, weight.nbytes)
                end += align(weight.nbytes)
        sized.append(WeightRange(end - start, worth))
    return WeightArena(tuple(weights), places, end, tuple(sized))
