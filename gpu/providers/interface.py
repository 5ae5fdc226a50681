"""The `Provider` protocol, the candidates that a provider offers, and the target that it offers them for."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, Literal, Protocol, TypeVar

from gpu.kernels.launch import Chip, Launch
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Feature, Problem
from gpu.providers.limits import Limits

Backend = Literal["cudnn", "triton", "host", "subgraph"]
# The reason for which a kernel cannot be used, and the detail.
Failure = tuple[str, str | None]


@dataclass(frozen=True)
class Candidate:
    """One kernel for a problem, and what is known of it.

    A Triton kernel has a `launch`, and cuDNN's is known by its `algorithm`. `math` is empty until the
    candidate has been examined. Only the tuner measures `time_us` and `error`.
    """

    provider: Backend
    algorithm: str
    rejected: str | None = None
    detail: str | None = None
    math: str = ""
    workspace_bytes: int = 0
    time_us: float | None = None
    error: float | None = None
    launch: Launch | None = None

    @classmethod
    def of(cls, launch: Launch, math: Math) -> "Candidate":
        return cls("triton", launch.algorithm, None, None, math.value, launch.workspace_bytes, launch=launch)

    def rejecting(self, reason: str, detail: str | None = None) -> "Candidate":
        return replace(self, rejected=reason, detail=detail)

    def without_launch(self) -> "Candidate":
        return replace(self, launch=None)


# A problem's candidates. The first that is not rejected is the one to use.
Ranking = tuple[Candidate, ...]


class CudnnEngine(Protocol):
    """What cuDNN can tell of one engine for one problem. Each answer costs more than the one before."""

    @property
    def algorithm(self) -> str: ...

    def has_any_note(self, notes: Collection[str]) -> bool:
        """Whether it has one of these numerical notes."""

    def workspace_bytes(self) -> int:
        """Builds the engine's plan and returns its workspace. Raises DeviceError if it cannot be built."""

    def keeps_nan(self) -> bool:
        """Runs the engine, and returns whether NaN in its input reaches its output."""


@dataclass(frozen=True)
class Target:
    """The facts that kernels are chosen from: a chip, its cuDNN if it has one, and what is ruled out.

    `cudnn_engines` lists a problem's engines, best first. `failed` has the algorithms that have been
    seen to fail on a problem.
    """

    chip: Chip
    limits: Limits = field(default_factory=Limits)
    cudnn_engines: Callable[[ConvProblem], Sequence[CudnnEngine]] = lambda problem: ()
    failed: Mapping[tuple[Problem, str], Failure] = field(default_factory=dict)

    @cached_property
    def known_launches(self) -> dict[Problem, Mapping[str, Launch]]:
        """The results of `table.triton_launches`, which a tuned load needs several times for each problem."""
        return {}

    def screen(self, problem: Problem, candidate: Candidate) -> Candidate:
        """The candidate, rejected if it has failed or the limits rule it out."""
        failure = self.failed.get((problem, candidate.algorithm)) if self.failed else None
        if not failure and isinstance(problem, ConvProblem):
            failure = self.limits.rejection(candidate.algorithm, candidate.workspace_bytes)
        return candidate.rejecting(*failure) if failure and not candidate.rejected else candidate


class Provider(Protocol):
    """A family of kernels. Subclass it for the defaults."""

    @property
    def is_costly(self) -> bool:
        """Whether listing or examining its candidates takes milliseconds, and so is done only at need."""
        return False

    def priority(self, problem: Problem, chip: Chip) -> int:
        """Its place in the heuristic's order, the highest first. Equals keep the order of the table."""
        return 0

    def candidates(self, problem: Problem, target: Target) -> Iterable[Candidate]:
        """Its kernels for a problem, the most promising first. There are none if it cannot solve it."""

    def examine(self, problem: Problem, candidate: Candidate, target: Target, probe_nan: bool) -> Candidate:
        """One of its candidates with its needs filled in, or rejected. Only `probe_nan` runs anything."""
        return target.screen(problem, candidate)


@dataclass(frozen=True)
class TritonConvProvider(Provider):
    """The provider of one Triton convolution kernel, which supports the `features` and no others."""

    launches: Callable[[ConvProblem, Chip], Iterable[Launch]]
    features: Collection[Feature]
    is_preferred: Callable[[ConvProblem, Chip], bool] = lambda problem, chip: False

    def priority(self, problem: Problem, chip: Chip) -> int:
        return int(isinstance(problem, ConvProblem) and self.is_preferred(problem, chip))

    def candidates(self, problem: Problem, target: Target) -> Iterable[Candidate]:
        if not isinstance(problem, ConvProblem) or not problem.features.issubset(self.features):
            return ()
        return (Candidate.of(launch, problem.math) for launch in self.launches(problem, target.chip))


_Problem = TypeVar("_Problem")


@dataclass(frozen=True)
class SingleKernelProvider(Provider, Generic[_Problem]):
    """The provider of the one kernel that solves a type of problem."""

    problem_type: type[_Problem]
    candidate: Callable[[_Problem, Target], Candidate]

    def candidates(self, problem: Problem, target: Target) -> Iterable[Candidate]:
        return [self.candidate(problem, target)] if isinstance(problem, self.problem_type) else ()
