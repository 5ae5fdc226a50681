"""Every provider. Among equals in priority, the heuristic prefers the earlier."""

from collections.abc import Mapping

from gpu.kernels.launch import Launch
from gpu.kernels.problems import Problem
from gpu.providers import (
    cudnn,
    depthwise,
    direct,
    expansion,
    host,
    implicit_gemm,
    indexed,
    matvec,
    pack,
    planar,
    pool,
    products,
    stem,
    strided,
)
from gpu.providers.interface import Candidate, Provider, Target

PROVIDERS: tuple[Provider, ...] = (
    stem.PROVIDER,
    stem.INT8_PROVIDER,
    planar.PROVIDER,
    depthwise.PROVIDER,
    matvec.PROVIDER,
    implicit_gemm.PROVIDER,
    expansion.PROVIDER,
    direct.PROVIDER,
    cudnn.PROVIDER,
    pack.PROVIDER,
    pool.PROVIDER,
    strided.PROVIDER,
    products.PROVIDER,
    indexed.PROVIDER,
    host.PROVIDER,
)


def triton_launches(problem: Problem, target: Target) -> Mapping[str, Launch]:
    """The launches of all of convserve's own kernels for a problem, by algorithm."""
    if (launches := target.known_launches.get(problem)) is None:
        offered = (c for each in PROVIDERS if not each.is_costly for c in each.candidates(problem, target))
        launches = target.known_launches[problem] = {c.algorithm: c.launch for c in offered if c.launch}
    return launches


def find_candidate(problem: Problem, algorithm: str, target: Target) -> Candidate | None:
    """The examined candidate of that name, if a provider offers it."""
    for provider in sorted(PROVIDERS, key=lambda provider: provider.is_costly):
        for candidate in provider.candidates(problem, target):
            if candidate.algorithm == algorithm:
                return provider.examine(problem, candidate, target, probe_nan=False)
    return None
