"""The provider of the steps that the host runs or launches."""

from gpu.kernels.problems import HostProblem
from gpu.providers.interface import Candidate, SingleKernelProvider, Target


def _candidate(problem: HostProblem, target: Target) -> Candidate:
    if problem.algorithm == "subgraph":
        return Candidate("subgraph", "planned_by_shape")
    return Candidate("host", problem.algorithm)


PROVIDER = SingleKernelProvider(HostProblem, _candidate)
