"""What changed between two plan documents, and what that cost."""

from dataclasses import dataclass
from typing import Any

_Step = dict[str, Any]


@dataclass(frozen=True)
class Change:
    """A run of layers whose steps differ. A time is None unless every step in the run was timed."""

    shape: str
    layers: tuple[str, ...]
    before: tuple[str, ...]
    after: tuple[str, ...]
    before_us: float | None
    after_us: float | None


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    """The changes at the shapes that both plans have. Raises ValueError for different models."""
    earlier = {program["shape"]: program["steps"] for program in before["programs"]}
    shared = [program for program in after["programs"] if program["shape"] in earlier]
    if not shared:
        raise ValueError("the two plans have no input shape in common")
    return [
        change
        for program in shared
        for change in _compare(program["shape"], earlier[program["shape"]], program["steps"])
    ]


def _compare(shape: str, before: list[_Step], after: list[_Step]) -> list[Change]:
    """One shape's changes. Fusion may group nodes differently, so a run ends where both sides agree."""
    if _nodes(before) != _nodes(after):
        raise ValueError("the two plans are of different models")
    found = []
    while before:
        old, new = 1, 1
        while gap := len(_nodes(before[:old])) - len(_nodes(after[:new])):
            old, new = old + (gap < 0), new + (gap > 0)
        if _algorithms(before[:old]) != _algorithms(after[:new]):
            a, b = before[:old], after[:new]
            found.append(Change(shape, _nodes(a), _algorithms(a), _algorithms(b), _time_us(a), _time_us(b)))
        before, after = before[old:], after[new:]
    return found


def _nodes(steps: list[_Step]) -> tuple[str, ...]:
    return tuple(node for step in steps for node in step["nodes"])


def _algorithms(steps: list[_Step]) -> tuple[str, ...]:
    return tuple(step["algorithm"] for step in steps)


def _time_us(steps: list[_Step]) -> float | None:
    times = [step["time_us"] for step in steps]
    return None if None in times else round(sum(times), 2)
