"""The rules for picking from a ranking, given facts. What cuDNN really reports is in test_cudnn_engines."""

from dataclasses import dataclass

import pytest

from gpu.errors import DeviceError
from gpu.graph.ir import Shape, Window
from gpu.kernels.launch import Chip
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, ConvTypes
from gpu.plan.kernel_selection.heuristic import heuristic_ranking
from gpu.plan.kernel_selection.selector import usable
from gpu.providers.interface import Target
from gpu.providers.limits import Limits


@dataclass
class Facts:
    algorithm: str
    notes: tuple = ()
    workspace: int | None = 0
    nan: bool = True

    def has_any_note(self, notes):
        return bool(set(notes) & set(self.notes))

    def workspace_bytes(self):
        if self.workspace is None:
            raise DeviceError("no kernel for this shape")
        return self.workspace

    def keeps_nan(self):
        return self.nan


def rank(engines, precision="tf32", activation="relu", deny=()):
    """The ranking on a GPU that the heuristic has no rules for, where cuDNN's own decides."""
    types = ConvTypes.uniform(Math(precision))
    problem = ConvProblem(types, Shape(1, 8, 4, 4), 8, Window(), activation=activation)
    return heuristic_ranking(problem, Target(Chip(80, 108, 163 << 10), Limits(100, deny), lambda _: engines))


def choose(*arguments, **named):
    return next(iter(usable(rank(*arguments, **named))), None)


def test_the_first_acceptable_engine_wins_and_each_loser_has_its_reason():
    ranking = rank(
        [
            Facts("a", ("FFT",)),
            Facts("b", ("NONDETERMINISTIC",)),
            Facts("c", ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")),
            Facts("d", ("REDUCED_PRECISION_REDUCTION",)),
            Facts("e", workspace=None),
            Facts("f", workspace=101),
            Facts("g", nan=False),
            Facts("h", ("TENSOR_CORE",), workspace=100),
            Facts("i"),
        ]
    )
    choice = usable(ranking)[0]
    assert (choice.provider, choice.algorithm, choice.math, choice.workspace_bytes) == (
        "cudnn",
        "h",
        "tf32",
        100,
    )
    assert [candidate.rejected for candidate in ranking[:9]] == [
        "fft", "nondeterministic", "narrows_inputs", "narrow_accumulator", "unsupported", "workspace",
        "drops_nan", None, None,
    ]  # fmt: skip


def test_fp32_takes_no_tensor_core():
    ranking = rank([Facts("fast", ("TENSOR_CORE",)), Facts("exact")], "fp32")
    assert (usable(ranking)[0].algorithm, ranking[0].rejected) == ("exact", "uses_tf32")


def test_an_engine_without_tensor_cores_is_reported_as_fp32_under_tf32():
    assert choose([Facts("exact")]).math == "fp32"


def test_nan_is_no_concern_without_an_activation():
    assert choose([Facts("a", nan=False)], activation="none").algorithm == "a"


@pytest.mark.parametrize("engines", [[], [Facts("a", workspace=101)]])
def test_the_fallback_is_triton_with_no_workspace(engines):
    choice = choose(engines)
    assert (choice.provider, choice.workspace_bytes) == ("triton", 0)


def test_a_denied_engine_yields_to_the_next_and_nothing_may_be_left():
    ranking = rank([Facts("eng1_k2=3"), Facts("eng2")], deny=("eng1_*",))
    assert (usable(ranking)[0].algorithm, ranking[0].rejected) == ("eng2", "denied")
    assert choose([Facts("eng2")], deny=("*",)) is None
