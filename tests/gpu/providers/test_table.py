from dataclasses import dataclass, replace

from gpu.graph.ir import Shape, Window
from gpu.kernels.launch import H100
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, ConvTypes, Fusion
from gpu.plan.kernel_selection.heuristic import heuristic_ranking
from gpu.plan.kernel_selection.tuned import to_measure
from gpu.providers import implicit_gemm, table
from gpu.providers.gemm_tilings import GemmTiling
from gpu.providers.interface import Target, TritonConvProvider

PLAIN = ConvProblem(ConvTypes.uniform(Math.FP16), Shape(1, 16, 8, 8), 16, Window())


@dataclass(frozen=True)
class Unheard(Fusion):
    key = "unheard"


def launches(problem, chip):
    launch = implicit_gemm.launch(problem, GemmTiling(16, 16, 16, 4, 2))
    return [replace(launch, algorithm="newcomer")]


def test_a_new_fusion_is_offered_only_to_the_provider_that_lists_it(monkeypatch):
    problem = PLAIN.fusing(Unheard())
    assert heuristic_ranking(problem, Target(H100)) == ()
    monkeypatch.setattr(table, "PROVIDERS", (*table.PROVIDERS, TritonConvProvider(launches, {Unheard})))
    assert [candidate.algorithm for candidate in heuristic_ranking(problem, Target(H100))] == ["newcomer"]


def test_a_new_provider_is_ranked_by_its_priority_and_offered_to_the_tuner(monkeypatch):
    provider = TritonConvProvider(launches, (), lambda problem, chip: True)
    monkeypatch.setattr(table, "PROVIDERS", (*table.PROVIDERS, provider))
    assert heuristic_ranking(PLAIN, Target(H100))[0].algorithm == "newcomer"
    assert "newcomer" in [candidate.algorithm for candidate in to_measure(PLAIN, Target(H100), ())[0]]
