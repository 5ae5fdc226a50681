"""Every provider. Among equals in priority, the heuristic prefers the earlier."""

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


def triton_launches(problem: Problem, target: Target) -> dict[str, Launch]:
    """The launches of all of convserve's own kernels for a problem, by algorithm."""
    offered = (
        c for provider in PROVIDERS if not provider.is_costly for c in provider.candidates(problem, target)
    )
    return {candidate.algorithm: candidate.launch for candidate in offered if candidate.launch}


def find_candidate(problem: Problem, algorithm: str, target: Target) -> Candidate | None:
    """The examined candidate of that name, if a provider offers it."""
    for provider in sorted(PROVIDERS, key=lambda provider: provider.is_costly):
        for candidate in provider.candidates(problem, target):
            if candidate.algorithm == algorithm:
                return provider.examine(problem, candidate, target, probe_nan=False)
    return None
