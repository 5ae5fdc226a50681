"""The provider of steps that the host runs."""

from gpu.kernels.problems import HostProblem
from gpu.providers.interface import Candidate, SingleKernelProvider

PROVIDER = SingleKernelProvider(HostProblem, lambda problem, target: Candidate("host", problem.algorithm))
