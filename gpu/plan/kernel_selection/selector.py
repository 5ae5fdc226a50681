"""One shape's steps and kernels: the cheapest cover of its tasks, and a candidate for each problem."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpu.errors import ModelError
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.fusion import cheapest_cover
from gpu.plan.tasks import Task
from gpu.providers.interface import Candidate, Ranking


@dataclass(frozen=True)
class Selection:
    """One shape's steps, with the kernel and the ranking for each of their problems."""

    tasks: Sequence[Task]
    choices: Mapping[Problem, Candidate]
    rankings: Mapping[Problem, Ranking]


@dataclass(frozen=True)
class KernelSelector:
    """A way to choose steps and kernels. `heuristic` and `tuned` each make one.

    `cost` decides among fusions, and is infinite for one that must not be used. A problem in `winners`
    gets that algorithm if it can be used, and any other gets the first usable one of its ranking.
    """

    rank: Callable[[Problem], Ranking]
    cost: Callable[[Task], float]
    winners: Mapping[Problem, str] = field(default_factory=dict)

    def choose(self, problem: Problem) -> Candidate | None:
        allowed, winner = usable(self.rank(problem)), self.winners.get(problem)
        return next((each for each in allowed if each.algorithm == winner), allowed[0] if allowed else None)

    def select(self, options: Sequence[Sequence[Task]]) -> Selection:
        """Raises ModelError if some step is left with no kernel."""
        tasks = cheapest_cover(options, self.cost)
        choices: dict[Problem, Candidate] = {}
        rankings: dict[Problem, Ranking] = {}
        for task in tasks:
            if (problem := task.problem) in choices:
                continue
            if not (choice := self.choose(problem)):
                raise ModelError(
                    f"no kernel is left for {task.main.name!r}; "
                    "deny fewer, or see `convserve conv` for its shape"
                )
            choices[problem] = choice
            if isinstance(problem, ConvProblem):
                rankings[problem] = tuple(candidate.without_launch() for candidate in self.rank(problem))
        return Selection(tasks, choices, rankings)


def usable(ranking: Iterable[Candidate]) -> list[Candidate]:
    return [candidate for candidate in ranking if not candidate.rejected]
